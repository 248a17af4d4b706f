"""Trackway away from this checkout and this environment."""

import os
import shutil
import subprocess
import sys

from tests.support import BIN, ROOT, run_exactly


class Environment:
    """A new virtual environment, and an empty folder to work in."""

    def __init__(self, root):
        self.folder, prefix = root / "empty", root / "venv"
        self.folder.mkdir()
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
        self._env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        self._env |= {
            "VIRTUAL_ENV": str(prefix),
            "HF_HUB_OFFLINE": "1",
            "HF_HOME": str(root / "hf"),
        }
        self._env |= {"PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        self._env.pop("TF_CPP_MIN_LOG_LEVEL")  # A user has not set it.
        self._env.pop("PYTHONDONTWRITEBYTECODE", None)  # Every command would compile Beam again.
        (prefix / "bin/uv").symlink_to(BIN / "uv")

    def run(self, *command, check=True, env=None):
        return run_exactly(command, self.folder, self._env | (env or {}), check, timeout=900)


def copy_project(folder):
    """All that a package is built from, as it is in the working tree."""
    for name in ("trackway", "pipelines", "train", "datasets", "configs"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder

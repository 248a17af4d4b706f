"""Optional dependencies, and the command that installs one that is missing."""

import importlib
import importlib.metadata
import importlib.util
import json
import urllib.parse
from collections.abc import Iterable
from types import ModuleType

from trackway.errors import TrackwayError


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or a module of ours that needs one."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing(error.name or module, extra) from error


def check_installed(packages: Iterable[str], extra: str) -> None:
    """Refuse at once, without the seconds that importing them takes."""
    for package in packages:
        if not is_installed(package):
            raise missing(package, extra)


def is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ImportError:
        return False


def missing(package: str, extra: str) -> TrackwayError:
    return TrackwayError(f"{package} is not installed. Run: {install_command(extra)}")


def install_command(extra: str) -> str:
    """It names the source that Trackway came from, because no package index has it."""
    for found in importlib.metadata.distributions(name="trackway"):
        origin = json.loads(found.read_text("direct_url.json") or "{}")
        if not (url := origin.get("url")):
            break
        pip = "uv pip" if (found.read_text("INSTALLER") or "").strip() == "uv" else "pip"
        if origin.get("dir_info", {}).get("editable"):
            folder = urllib.parse.unquote(urllib.parse.urlparse(url).path)
            return f'{pip} install -e "{folder}[{extra}]"'
        if repository := origin.get("vcs_info"):
            url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
        return f'{pip} install "trackway[{extra}] @ {url}"'
    return f'pip install ".[{extra}]", in a clone of Trackway'

"""Which folder may import what."""

import ast
import sys

import pytest

from tests.support import ROOT, run

OURS = {"trackway", "pipelines", "train", "datasets", "configs", "benchmarks", "tests"}
MAY_IMPORT = {
    "trackway": {"trackway"},
    "pipelines": {"pipelines", "trackway"},
    "datasets": {"pipelines", "trackway"},
    "train": {"train", "pipelines", "trackway"},
    "configs": {"train", "trackway"},
}
BASE = {
    "numpy",
    "numba",
    "llvmlite",
    "cv2",
    "simplejpeg",
    "google_crc32c",
    "pydantic",
    "ml_collections",
    "tqdm",
}
JAX = {"jax", "flax", "orbax"}


def imported(path, top_level_only=False):
    tree = ast.parse(path.read_text())
    for node in tree.body if top_level_only else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


def sources(folder):
    found = sorted((ROOT / folder).rglob("*.py"))
    assert found
    return found


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_folders_import_in_one_direction(folder):
    for path in sources(folder):
        assert set(imported(path)) & OURS <= MAY_IMPORT[folder], path


def test_the_core_needs_only_base_packages_and_jax_only_for_policies():
    for path in sources("trackway"):
        allowed = BASE | (JAX if "policies" in path.parts else set())
        assert set(imported(path)) - OURS - sys.stdlib_module_names <= allowed, path


def test_trainers_import_pipelines_lazily():
    for path in sources("train"):
        assert "pipelines" not in imported(path, top_level_only=True), path


def test_importing_trackway_loads_nothing_heavy():
    code = "import sys, trackway, trackway.data.loader, pipelines; print(*sys.modules)"
    loaded = set(run("python", "-c", code).stdout.split())
    assert not loaded & {"tensorflow", "apache_beam", "jax"}


def test_format_folders_are_no_packages_and_shadow_none():
    import importlib.util

    assert not list((ROOT / "datasets").rglob("__init__.py"))
    for reader in (ROOT / "datasets").glob("*/reader.py"):
        name = reader.parent.name
        assert importlib.util.find_spec(name) is None or "datasets" in str(
            importlib.util.find_spec(name)
        )
        assert (reader.parent / f"{name}_dataset_builder.py").exists()


def test_the_wheel_keeps_formats_and_presets_inside_trackway(tmp_path):
    import zipfile

    run("python", "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    tops = {name.split("/")[0] for name in names if ".dist-info" not in name}
    assert tops == {"trackway", "pipelines", "train"}
    assert {"trackway/datasets/d4rl_hdf5/reader.py", "trackway/configs/bc/pointmaze.py"} <= set(
        names
    )

"""Which folder may import what, as docs/architecture.md describes it."""

import ast
import graphlib
import importlib.util
import re
import sys
import zipfile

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
    "obstore",
    "llvmlite",
    "cv2",
    "simplejpeg",
    "deflate",
    "google_crc32c",
    "pydantic",
    "tenacity",
    "upath",  # named for types alone
    "tqdm",
}
DATA = [f"trackway.data.{name}" for name in ("storage", "stats", "fields", "sampling", "images")]
DATA.append("trackway.data")
SHARED = {"trackway.data.config", "trackway.data.stride", "trackway.data.windows"}
CORE = {*DATA, "trackway.policies", "trackway.policies.networks", "trackway.policies.pretrained"}
TRAINING = {f"train.{name}" for name in ("distributed", "runs", "envs", "finetuning")}
# Each layer, and those that it may import besides itself.
LAYERS = {
    **{layer: set(DATA[:depth]) for depth, layer in enumerate(DATA)},
    "trackway.policies.networks": {"trackway.data.fields", "trackway.data.sampling"},
    "trackway.policies.pretrained": {"trackway.policies.networks"},
    "trackway.policies": CORE,
    "trackway.serving": CORE,
    "trackway.inspection": set(DATA),
    "trackway.pages": {*DATA, "trackway.inspection"},
    "trackway.viewer": {*DATA, "trackway.inspection"},
    "train.distributed": CORE,
    "train.runs": {*CORE, "train.distributed"},
    "train.common": {*CORE, *TRAINING, "pipelines"},
    "train.finetuning": CORE,
    "train.envs": {*CORE, "train.runs", "train"},
    "train": {*CORE, *TRAINING, "train.common", "pipelines"},
    "pipelines": {
        *CORE,
        "trackway.inspection",
        "trackway.pages",
        "trackway.serving",
        "trackway.viewer",
    },
}
JAX = {"jax", "flax", "orbax"}
# What a folder may import besides the base packages.
FURTHER = {
    "policies": JAX,
    "pretrained": {"huggingface_hub", "safetensors", "scipy", "tokenizers"},
    "serving": {"msgpack", "websockets"},
    "viewer": {"starlette", "uvicorn"},
}


def imported(path, top_level_only=False):
    tree = ast.parse(path.read_text())
    for node in tree.body if top_level_only else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


def our_modules(path):
    """The full names of what a file imports from us."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, path
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (name for name in names if name.split(".")[0] in OURS)


def layer_of(name):
    """The innermost layer that holds a module, or None for the plain helpers in `trackway/`."""
    holding = [layer for layer in (*LAYERS, *SHARED) if f"{name}.".startswith(f"{layer}.")]
    return max(holding, key=len, default=None)


def sources(folder):
    found = sorted((ROOT / folder).rglob("*.py"))
    assert found
    return found


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_folders_import_in_one_direction(folder):
    for path in sources(folder):
        assert set(imported(path)) & OURS <= MAY_IMPORT[folder], path


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@pytest.mark.parametrize("layer", [*LAYERS, *sorted(SHARED)])
def test_layers_import_only_those_below(layer):
    paths = [p for p in sources(layer.split(".")[0]) if layer_of(module_of(p)) == layer]
    assert paths
    for path in paths:
        for name in our_modules(path):
            assert layer_of(name) in {None, layer, *SHARED, *LAYERS.get(layer, ())}, (path, name)


def test_no_modules_import_each_other_as_they_load():
    files = {module_of(p): p for name in ("trackway", "pipelines", "train") for p in sources(name)}

    def loads(path):
        for node in ast.parse(path.read_text()).body:
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                whole = f"{node.module}.{alias.name}"
                yield whole if whole in files else node.module

    graph = {name: set(loads(path)) & files.keys() for name, path in files.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(files)


def test_our_modules_are_imported_by_string_in_few_places():
    """mypy and the tests above cannot see such an import."""
    pattern = re.compile(r"""(require|import_module|run_module)\(f?"(trackway|pipelines|train)\.""")
    files = (path for name in ("trackway", "pipelines", "train") for path in sources(name))
    assert [path.name for path in files if pattern.search(path.read_text())] == ["programs.py"]


def test_the_core_needs_only_base_packages_and_jax_only_for_policies():
    for path in sources("trackway"):
        allowed = BASE.union(*(FURTHER.get(part, ()) for part in path.relative_to(ROOT).parts))
        assert set(imported(path)) - OURS - sys.stdlib_module_names <= allowed, path


def test_trainers_import_pipelines_lazily():
    for path in sources("train"):
        assert "pipelines" not in imported(path, top_level_only=True), path


def test_importing_trackway_loads_nothing_heavy():
    code = "import sys, trackway, trackway.data.loader, pipelines; print(*sys.modules)"
    loaded = set(run("python", "-c", code).stdout.split())
    assert not loaded & {"tensorflow", "apache_beam", "jax"}


def test_format_folders_are_no_packages_and_shadow_none():
    assert not list((ROOT / "datasets").rglob("__init__.py"))
    for reader in (ROOT / "datasets").glob("*/reader.py"):
        name = reader.parent.name
        spec = importlib.util.find_spec(name)
        assert spec is None or "datasets" in str(spec)
        assert (reader.parent / f"{name}_dataset_builder.py").exists()


def test_the_wheel_keeps_formats_and_presets_inside_trackway(tmp_path):
    run("python", "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    tops = {name.split("/")[0] for name in names if ".dist-info" not in name}
    assert tops == {"trackway", "pipelines", "train"}
    assert {f"{top}/py.typed" for top in tops} <= set(names)
    assert {"trackway/datasets/d4rl_hdf5/reader.py", "trackway/configs/bc/pointmaze.py"} <= set(
        names
    )
    page = {str(path.relative_to(ROOT)) for path in (ROOT / "trackway/viewer/static").iterdir()}
    assert page and page <= set(names)

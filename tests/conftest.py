import gc
import os
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

# Nothing here may look for a cloud, claim a GPU, or write to the user's own cache.
os.environ |= {"NO_GCE_CHECK": "true", "JAX_PLATFORMS": "cpu", "TF_CPP_MIN_LOG_LEVEL": "2"}
# Most of a tiny network's time would go to optimising its code.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    os.environ["TRACKWAY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _compile_once(_session_cache):
    """Many tests build the same tiny networks."""
    from train.common.cli import cache_compiled_code

    cache_compiled_code()


@pytest.fixture(autouse=True)
def _release_compiled_code(request):
    """Each compiled kernel holds memory mappings, and Linux ends a process that has 65,530."""
    yield
    if request.node.get_closest_marker("long") and (jax := sys.modules.get("jax")):
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache that starts empty."""
    monkeypatch.setenv("TRACKWAY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def public_data():
    """Real files made by other people, which are not part of the project."""
    folder = Path(os.environ.get("TRACKWAY_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set TRACKWAY_TEST_DATA to the folder of public trajectory files")
    return folder


@pytest.fixture(scope="module")
def chromium():
    from benchmarks.browser import has_chromium, start_chromium

    if not has_chromium():
        pytest.skip("install chromium and chromedriver")
    with start_chromium() as started:
        yield started


@pytest.fixture(scope="module")
def bucket_server():
    from tests.support.bucket import serve

    with serve() as bucket:
        yield bucket


@pytest.fixture
def bucket(bucket_server):
    """An S3 API on loopback, at which `s3://` and `gs://` both point."""
    from tests.support.bucket import for_one_test

    with for_one_test(bucket_server):
        yield bucket_server

"""What Dataflow's workers are given is enough: the image's packages, or what Beam stages.

Each job is submitted, from an environment with only the image's packages, to a fake Dataflow, and
its data is in an S3 server. Both are on loopback. `make test-install` runs these tests.
"""

import concurrent.futures
import contextlib
import inspect
import io
import re
import shlex
import shutil
import tarfile
import threading

import fsspec
import pytest
from docker.utils.build import exclude_paths
from moto.server import ThreadedMotoServer

from tests.support import ROOT, convert
from tests.support.dataflow import FakeDataflow, run_graph
from tests.support.installing import Environment, copy_project
from tests.support.recordings import READER, write_recordings
from tests.support.samples import SAMPLES

JUNK = (
    *("runs/bc/policy.json", ".venv/lib/site.py", "tests/stored/v1/a.py", "docs/scaling.md"),
    *("demos.hdf5", "data/raw/take0.json", "keys.json", "scratch/train/notes.py"),
    *("datasets/teleop/1.0.0/teleop-train.tfrecord-00000", "datasets/d4rl_hdf5/raw.hdf5"),
    *("datasets/teleop/dataset_info.json", "trackway/__pycache__/files.cpython-312.pyc"),
)
WORKER = f"""
import pathlib, trackway
from apache_beam.portability.api import beam_runner_api_pb2
assert "site-packages" in trackway.__file__
{inspect.getsource(run_graph)}
run_graph(beam_runner_api_pb2.Pipeline.FromString(pathlib.Path("pipeline.pb").read_bytes()))
"""
SYSTEM_LIBRARIES = """
import pathlib, sys
import av, cv2, gcsfs, imagecodecs, pyarrow.parquet, tensorflow, pipelines.conversion.pipeline
import pipelines.indexing.pipeline, apache_beam.runners.worker.sdk_worker_main
from pipelines.sources.formats import Format, shipped_formats
readers = [Format.find(name).reader for name in shipped_formats()]
paths = {line.split()[-1] for line in open("/proc/self/maps")}
outside = [p for p in paths if "/lib" in p and not p.startswith((sys.prefix, sys.base_prefix))]
print(*{pathlib.Path(p).name.split(".so")[0] for p in outside if ".so" in p})
"""
# Debian's base system, and what Python's own modules link to.
IN_SLIM_IMAGE = re.compile(
    r"ld-linux.*|lib(c|m|mvec|dl|rt|util|pthread|resolv|gcc_s|stdc\+\+|z|bz2|lzma|zstd|ffi|uuid|ssl"
    r"|crypto|crypt|sqlite3|expat|readline|tinfo|ncursesw|python3.*)"
)


def files_of(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """One that has been worked in."""
    folder = copy_project(tmp_path_factory.mktemp("checkout"))
    for name in JUNK:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.fixture(scope="module")
def needed(checkout):
    sources = {name for name in files_of(checkout) if "__pycache__" not in name}
    return sources - {*JUNK, ".gitignore"}


@pytest.fixture(scope="module")
def context(checkout, tmp_path_factory):
    """What `docker build` would send."""
    folder, patterns = tmp_path_factory.mktemp("context"), (ROOT / ".dockerignore").read_text()
    patterns = [line for line in patterns.splitlines() if line and not line.startswith("#")]
    for name in exclude_paths(str(checkout), patterns) & files_of(checkout):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(checkout / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def image(context, tmp_path_factory):
    """The Dockerfile's own install line, with `--build-arg EXTRA_PACKAGES=s3fs`."""
    text = (ROOT / "docker/worker.Dockerfile").read_text().replace("\\\n", " ")
    (line,) = re.findall(r"^RUN (.*)", text, re.M)
    line = line.replace(re.search(r"^COPY \. (\S+)", text, re.M)[1], str(context))
    words = shlex.split(line.replace("${EXTRA_PACKAGES}", "s3fs"))
    env = Environment(tmp_path_factory.mktemp("image"))
    env.run("uv", *(word for word in words if word != "--no-cache-dir"))
    return env


@pytest.fixture(scope="module")
def empty(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("worker"))


@pytest.fixture
def cloud(monkeypatch):
    """A fake Dataflow, a client of S3, and the variables that aim every client at the two."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with contextlib.closing(FakeDataflow()) as service:
        variables = {"AWS_ENDPOINT_URL": endpoint, "STORAGE_EMULATOR_HOST": service.endpoint}
        variables |= {"AWS_ACCESS_KEY_ID": "x", "AWS_SECRET_ACCESS_KEY": "x"}
        variables |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        s3 = fsspec.filesystem("s3", endpoint_url=endpoint, use_listings_cache=False)
        s3.mkdir("lab")
        yield service, s3, variables
        s3.rm("lab", recursive=True)
    server.stop()


def convert_on(worker, install, launcher, cloud, raw, format, options):
    """Run the job in `worker`, once `install` has had the staged files, and compare the result."""
    service, s3, variables = cloud
    s3.put(str(raw), "lab/raw", recursive=True)
    service.states, submitted = ["RUNNING"], threading.Event()
    service.after["create"] = submitted.set
    command = "trackway", "convert", "s3://lab/raw", "s3://lab/out", "--format", format
    with concurrent.futures.ThreadPoolExecutor() as pool:
        launch = pool.submit(launcher.run, *command, "--", *options, env=variables)
        launch.add_done_callback(lambda _: submitted.set())
        convert(raw, local := raw.with_name("local"), format=format)
        submitted.wait()
        assert service.jobs, launch.result().stderr
        try:
            staged = {name.split("/")[-1]: content for name, content in service.staged.items()}
            for name, content in staged.items():
                (worker.folder / name).write_bytes(content)
            shutil.rmtree(raw.with_name("readers"), ignore_errors=True)  # No worker has it.
            install(staged)
            worker.run("python", "-c", WORKER, env=variables)
        finally:
            service.jobs[0].states = ["DONE"]
        launch.result()
    shards = [path.name for path in local.glob("*.tfrecord-*")]
    assert shards
    for name in (*shards, "statistics.json"):
        assert s3.cat_file(f"lab/out/{name}") == (local / name).read_bytes(), name


def test_the_build_context_holds_the_project_and_no_junk(context, needed):
    assert files_of(context) == needed


def test_the_image_needs_no_library_that_the_slim_one_lacks(image):
    libraries = image.run("python", "-c", SYSTEM_LIBRARIES).stdout.split()
    assert "libc" in libraries
    assert [name for name in libraries if not IN_SLIM_IMAGE.fullmatch(name)] == []


def test_the_image_alone_runs_a_job(image, cloud, tmp_path):
    (tmp_path / "raw").mkdir()
    SAMPLES["lerobot_dataset"](tmp_path / "raw")

    def install(staged):
        assert list(staged) == ["pipeline.pb"]

    options = cloud[0].options()
    convert_on(image, install, image, cloud, tmp_path / "raw", "lerobot_dataset", options)


@pytest.mark.parametrize("format", ["teleop.py", "aloha_hdf5"])
def test_the_staged_package_runs_a_job_in_an_empty_environment(
    image, empty, checkout, needed, cloud, tmp_path, format
):
    if format in SAMPLES:
        SAMPLES[format](tmp_path / "raw")
    else:
        write_recordings(tmp_path / "raw", 3)
        (tmp_path / "readers").mkdir()
        (format := tmp_path / "readers" / format).write_text(READER)

    def install(staged):
        with tarfile.open(fileobj=io.BytesIO(staged["workflow.tar.gz"])) as archive:
            names = {name.partition("/")[2] for name in archive.getnames()}
        assert names - {"PKG-INFO", ".gitignore"} == needed
        # As a worker does when it boots. The pins only spare the test a second set of downloads.
        pins = "--constraint", checkout / "requirements.txt"
        empty.run("uv", "pip", "install", *pins, "-r", "requirements.txt")
        empty.run("uv", "pip", "install", "workflow.tar.gz")

    options = [*cloud[0].options(without=["sdk_"]), f"--setup_file={checkout}/pyproject.toml"]
    convert_on(empty, install, image, cloud, tmp_path / "raw", format, options)

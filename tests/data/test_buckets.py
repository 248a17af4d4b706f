"""A dataset in a bucket gives the batches of a disk, whatever the network does."""

import contextlib
import itertools
import json
import pickle
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest

import pipelines
import trackway
from tests.support import ROOT, assert_same, convert, demo, make_dataset, run, write_demos
from tests.support.bucket import DROP, DROP_IN_BODY, INDEXES, LISTINGS, SHARDS, serve
from tests.support.commands import trackway_prints
from tests.support.foreign import varied_rlds
from trackway import TrackwayError
from trackway.config import parse
from trackway.data.storage.bucket import (
    AccessDenied,
    BucketError,
    BucketPath,
    NoCredentials,
    NoSuchObject,
)
from trackway.data.storage.disk_cache import BLOCK_BYTES, BlockFile
from trackway.trees import map_leaves

LENGTHS = [1, 2, *range(30, 50, 2)]
STATE = {"state": ["state"], "normalize": "none", "batch_size": 4}
CAMERA = STATE | {"images": {"top": [16, 16]}}
# Far less than the frames, so that runs come and go.
RUNS = CAMERA | {"shuffle_bytes": 120_000}


def episode(number):
    length, rng = LENGTHS[number], np.random.default_rng(number)
    more = {
        "top": rng.integers(0, 256, (length, 16, 16, 3), np.uint8),
        "depth": rng.integers(0, 3000, (length, 8, 8, 1), np.uint16),
        "count": rng.integers(-(10**6), 10**6, (length, 2)),
    }
    return demo(length, number, terminal=number % 2 == 0, **more)


EPISODES = [episode(number) for number in range(len(LENGTHS))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    settings = {"shard_bytes": 120_000, "val_fraction": 0.2, "images": {"top": {"encoding": "png"}}}
    return Path(make_dataset(tmp_path_factory.mktemp("far") / "arm [1]", EPISODES, **settings))


@pytest.fixture
def url(bucket, folder):
    return bucket.upload(folder)


def load(path, own=None, **config):
    return trackway.load({"datasets": {"d": {"path": str(path), **(own or {})}}, **config})


def pair(url, folder, own=None, **config):
    return load(url, own, **config), load(folder, own, **{"order": "runs"} | config)


def take(batches, count):
    return list(itertools.islice(batches, count))


def train_shards(folder):
    return sorted(folder.glob("*-train.tfrecord*"))


@contextlib.contextmanager
def started(*arguments):
    """Python, which is killed if it outlasts the block."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


def every_other_step(trajectory):
    halved = map_leaves(lambda column: column[::2], trajectory)
    return halved | {"action": 2 * halved["action"]}


def is_long(trajectory):
    return trajectory["_len"][0] > 35


def test_runs_that_are_read_ahead_hold_the_raw_values(bucket, url):
    data = load(url, extra=["observation/count"], **RUNS)
    assert data.config.order == "runs" and data.pin.runs.run_lengths["d"] > 4
    assert not data.schedule.budget.kept_whole
    bucket.forget()
    for batch in take(data.batches(), 100):
        for row, (number, step) in enumerate(
            zip(batch["episode_id"], batch["step_id"], strict=True)
        ):
            raw = EPISODES[number]
            assert (batch["observation"]["state"][row, 0] == raw["obs"]["state"][step]).all()
            assert (batch["observation"]["image"]["top"][row, 0] == raw["obs"]["top"][step]).all()
            assert (batch["extra"]["observation/count"][row] == raw["obs"]["count"][step]).all()
            assert (batch["action"][row, 0] == raw["actions"][step]).all()
    assert 0 < len(bucket.requests(url, SHARDS)) < 0.5 * 400


@pytest.mark.parametrize(
    ("own", "config"),
    [
        ({}, {"n_obs": 2, "n_action": 5, "scales": [1, 7], "batch_size": 4}),
        ({}, RUNS | {"n_obs": 2, "goal": {}, "augment": {"scale_range": [0.5, 0.9]}}),
        ({}, RUNS | {"order": "global", "transitions": True}),
        ({}, STATE | {"images": {"depth": [8, 8]}, "shuffle_bytes": 20_000}),
        ({}, {"goal": {"source": "final"}, "shuffle_bytes": 3000, "batch_size": 4}),
        ({"language": "episode_metadata/source_episode"}, RUNS | {"language": True}),
        ({"transform": every_other_step, "filter": is_long, "exclude": [11]}, RUNS | {"n_obs": 2}),
    ],
    ids=["whole", "goals", "global", "depth", "integers", "language", "transform"],
)
def test_batches_are_those_of_a_disk(url, folder, own, config, cache):
    far, near = pair(url, folder, own, **config)
    assert (far.statistics, far.fingerprints) == (near.statistics, near.fingerprints)
    assert_same(far.batch(10**6), near.batch(10**6))
    assert_same(take(far.batches(3), 12), [near.batch(step) for step in range(3, 15)])


def test_small_columns_beside_cameras_are_fetched_once(bucket, url):
    data = load(url, **RUNS)
    batches = data.batches()
    take(batches, 100)  # an epoch
    source, episodes = data.train["d"].source, np.arange(len(data.train["d"].last))
    assert list(data.schedule.budget.kept_columns) == ["d"]
    bucket.fail(403, SHARDS)
    actions = source.numbers("action", episodes, source.lengths[:, None] - 1)[:, 0]
    assert actions.tolist() == [EPISODES[n]["actions"][-1].tolist() for n in source.ids]


def test_mix_foretells_the_requests_that_training_makes(bucket, url):
    settings = [f"--config.{key}={json.dumps(value)}" for key, value in RUNS.items()]
    printed = trackway_prints("mix", "--data", f"d={url}", "--steps-per-second", 100, *settings)
    run_length, _, _, requests, _ = printed.split("MB/s\nd")[1].split("\n")[0].split()
    data = load(url, **RUNS)
    batches = data.batches()
    take(batches, 60)
    bucket.forget()
    take(batches, 100)
    assert int(run_length) == data.pin.runs.run_lengths["d"]
    assert len(bucket.requests(url, SHARDS)) == pytest.approx(int(requests), rel=0.5)
    assert "Memory: 0.1 MB" in printed and "100 batches have 11" in printed  # all in `train`


def test_every_way_to_read_gives_what_a_disk_gives(url, folder):
    far, near = pair(url, folder, **RUNS)
    halves = [near.batch(step, 1, 2) for step in range(5, 9)]
    assert_same(take(pipelines.feed(far, 5, 1, 2).as_numpy_iterator(), 4), halves)
    assert_same(take(pickle.loads(pickle.dumps(far)).batches(5, 1, 2), 4), halves)
    assert_same(take(far.validation("d"), 3), take(near.validation("d"), 3))
    ids = "d", halves[0]["episode_id"][0], halves[0]["step_id"][0]
    assert_same(far.sample(*ids), near.sample(*ids))
    origin = near.trace(halves[0], 0)
    assert far.trace(halves[0], 0) == origin | {"shard": f"{url}/{Path(origin['shard']).name}"}


@pytest.mark.long
def test_feed_makes_blocks_of_state_batches_from_runs(url, folder):
    far, near = pair(url, folder, shuffle_bytes=3000, **STATE)
    batches = take(pipelines.batches(far, 2), 140)[::20]
    assert_same(batches, [near.batch(step) for step in range(2, 142, 20)])


def test_a_mixture_of_a_disk_and_a_bucket_is_that_of_two_disks(url, folder):
    def mixture(path, **more):
        datasets = {"a": {"path": str(folder), "split": "val"}, "b": {"path": path, "weight": 2}}
        return trackway.load({"datasets": datasets, **RUNS, **more})

    far, near = mixture(url), mixture(str(folder), order="runs")
    assert_same(take(far.batches(), 20), [near.batch(step) for step in range(20)])


def test_another_tools_dataset_is_read_by_an_index_kept_elsewhere(bucket, tmp_path):
    folder = varied_rlds(tmp_path)[0]
    url = bucket.upload(folder.parent)  # One above its version's folder.
    config = {"images": {"front": [8, 8], "side": [8, 8]}, "language": True, "batch_size": 6}
    near = load(folder, order="runs", **config)
    expected = [near.batch(0), *near.validation("d")]
    (indexes := tmp_path / "indexes").mkdir()
    for path in folder.glob("index-*"):
        shutil.move(path, indexes)
    for index in (str(indexes), bucket.upload(indexes)):
        far = load(url, {"index": index}, **config)
        assert_same([far.batch(0), *far.validation("d")], expected)


def test_a_preset_does_not_record_a_dataset_that_is_already_in_a_bucket(url, tmp_path, monkeypatch):
    from train.common.data import open_training_data

    monkeypatch.chdir(tmp_path)
    config = parse(trackway.DataConfig, {"datasets": {"d": {"path": url}}, **STATE})
    # Recording from this would raise.
    assert open_training_data(config, {"d": None}, None).names == ["d"]


@pytest.mark.long
def test_an_index_is_read_in_pieces_of_which_few_are_kept(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("trackway.data.storage.pages.KEPT_BYTES", 2 * 4096)
    monkeypatch.setattr("trackway.data.storage.bucket._BUFFER_BYTES", 4096)
    monkeypatch.setattr("trackway.data.storage.scan._RECORDS_COMPARED_FAR_AWAY", 1)
    # A seek for each step makes a table of many pages.
    wide = [np.random.default_rng(n).integers(0, 200, (6000, 129), np.int32) for n in range(3)]
    raw, folder = tmp_path / "raw", tmp_path / "d"
    for number, counts in enumerate(wide):
        write_demos(raw / f"{number}.hdf5", [demo(len(counts), count=counts)])
        if number:
            convert(raw, folder)
        if number == 1:
            data = load(url := bucket.upload(folder), extra=["observation/count"], **STATE)
            read = sum(request.size for request in bucket.requests(url, INDEXES))
            assert read < (folder / "index-train.zip").stat().st_size / 2
    bucket.upload(folder, url)  # An append replaces the index under the loader.
    for batch in map(data.batch, range(0, 4000, 1000)):
        places = zip(batch["episode_id"], batch["step_id"], strict=True)
        assert (batch["extra"]["observation/count"] == [wide[n][step] for n, step in places]).all()


def test_a_forked_worker_is_told_what_to_do(url):
    data = load(url, **RUNS)
    data.batch(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trackway.data.storage.bucket._first_process", lambda: -1)
        with pytest.raises(TrackwayError, match=r"num_workers=0.*spawn"):
            data.batch(1000)


def test_gcs_gives_the_batches_of_a_disk(url, folder):
    far, near = pair(url.replace("s3:", "gs:"), folder, **RUNS)
    assert_same(take(far.batches(), 3), take(near.batches(), 3))


def test_an_index_of_format_1_is_read_from_a_bucket(bucket, tmp_path, caplog):
    folder = shutil.copytree(ROOT / "tests/stored/v1/corridor", tmp_path / "corridor")
    far, near = pair(bucket.upload(folder), folder, images={"top": [8, 8]}, batch_size=4)
    assert "has format 1" in caplog.text
    assert_same(take(far.batches(), 3), take(near.batches(), 3))
    assert_same(list(far.validation("d")), list(near.validation("d")))


def test_an_unindexed_dataset_is_refused_with_the_command_and_its_time(bucket, url, caplog):
    bucket.delete(f"{url}/index-train.zip")
    with pytest.raises(TrackwayError, match=r"has no index.*about 1 min") as refusal:
        load(url)
    assert f"`trackway index '{url}' --out DIR`" in str(refusal.value)
    assert not bucket.requests(url, SHARDS)
    streamed = load(url.replace("s3:", "gs:"))
    assert streamed.config.feed == "stream" and "trackway index" in caplog.text
    with pytest.raises(TrackwayError, match="trackway index"):
        load(url.replace("s3:", "gs:"), order="runs")


@pytest.mark.parametrize("path", ["s3://lab/nothing", "s3://nowhere/arm", "gs://nowhere/arm"])
def test_a_wrong_address_is_named(bucket, path):
    with pytest.raises(TrackwayError, match=f"{path} does not exist"):
        load(path)


@pytest.mark.parametrize("fault", [503, 429, DROP, DROP_IN_BODY])
def test_a_passing_fault_changes_no_batch(bucket, url, folder, fault):
    bucket.fail(fault, every=3)
    bucket.fail(fault, LISTINGS, times=2)
    far, near = pair(url, folder, **RUNS)
    assert_same(take(far.batches(), 4), take(near.batches(), 4))
    assert any(request.fault for request in bucket.requests(url, SHARDS))


@pytest.mark.parametrize(
    "part", [LISTINGS, "dataset_info", INDEXES, SHARDS, "statistics", "manifest"]
)
@pytest.mark.parametrize(("fault", "kind"), [(403, AccessDenied), (503, BucketError)])
def test_a_lasting_fault_on_opening_names_the_object_and_blames_no_data(
    bucket, url, part, fault, kind
):
    bucket.fail(fault, part)
    with pytest.raises(kind, match=str(fault)) as failure:
        load(url, **STATE)
    name = str(failure.value).removeprefix(url)
    assert name != str(failure.value) and part.strip("?") in name and "damaged" not in name


@pytest.mark.parametrize("fault", [403, DROP, DROP_IN_BODY])
def test_a_loader_goes_on_after_a_lasting_fault_is_over(bucket, url, folder, fault):
    far, near = pair(url, folder, **RUNS | {"batch_size": 1})
    bucket.fail(fault, SHARDS)
    for read in (lambda: far.batch(50), lambda: next(far.batches())):
        with pytest.raises(BucketError, match=r"tfrecord-\d+ (may not|cannot) be read"):
            read()
    bucket.mend()
    assert_same(take(far.batches(), 10), take(near.batches(), 10))


def test_a_lasting_fault_on_gcs_is_an_error_and_only_missing_credentials_fall_back(bucket, url):
    from obstore.exceptions import GenericError

    bucket.fail(503)
    with pytest.raises(BucketError, match="503") as raised:
        load(url.replace("s3://", "gs://"))
    assert not isinstance(raised.value, NoCredentials)
    with pytest.raises(NoCredentials, match="SKIP_SIGNATURE"), BucketPath(url)._bucket._naming(""):
        raise GenericError("Generic GCS error: Error performing token request: status code: 404")


def test_a_replaced_or_deleted_shard_is_named(bucket, url, folder):
    data, shard = load(url, **RUNS), train_shards(folder)[0]
    content = shard.read_bytes()
    for other in (content[::-1], content[:100]):
        bucket.put(f"{url}/{shard.name}", other)
        with pytest.raises(BucketError, match=f"{shard.name} was replaced"):
            take(pipelines.batches(data), 200)
    bucket.delete(f"{url}/{shard.name}")
    with pytest.raises(NoSuchObject, match=f"{shard.name} does not exist"):
        take(data.batches(), 200)
    with pytest.raises(TrackwayError, match=f"{shard.name} is missing"):
        load(url)


def test_the_disk_cache_spares_a_second_loader_every_request_for_shards(bucket, url, folder, cache):
    def one_pass():
        bucket.forget()
        data = load(url, disk_cache_bytes=8 << 20, **CAMERA)
        assert_same(take(data.batches(), 3), expected)
        return len(bucket.requests(url, SHARDS))

    expected = take(load(folder, order="runs", **CAMERA).batches(), 3)
    assert one_pass() > 0 and one_pass() == 0

    blocks = np.memmap(cache / "blocks", np.uint8, "r+")
    blocks[20_000::5000] ^= 1
    blocks.flush()
    assert one_pass() > 0 and one_pass() == 0


def test_the_disk_cache_keeps_to_its_limit(bucket, url, folder, cache):
    limit = 3 * BLOCK_BYTES
    far = load(url, disk_cache_bytes=limit, **RUNS)
    assert_same(take(far.batches(), 30), take(load(folder, order="runs", **RUNS).batches(), 30))
    assert 0 < (cache / "blocks").stat().st_size <= limit
    with pytest.raises(TrackwayError, match="`disk_cache_bytes` of 100 holds no block"):
        load(url, disk_cache_bytes=100)


def test_the_disk_cache_evicts_the_block_least_recently_used(tmp_path):
    blocks, keys = (
        BlockFile(tmp_path / "blocks", 4 * BLOCK_BYTES),
        [bytes([n] * 16) for n in range(4)],
    )
    for key in keys[:3]:
        blocks.put(key, key * 10)
    blocks.get(keys[0])
    blocks.put(keys[3], keys[3] * 10)
    assert [blocks.get(key) == key * 10 for key in keys] == [True, False, True, True]


def test_the_disk_cache_never_serves_a_replaced_object(bucket, tmp_path, cache):
    url = None
    for seed in range(2):
        raw = demo(5, seed)
        url = bucket.upload(make_dataset(tmp_path / str(seed) / "d", [raw]), url)
        batch = load(url, disk_cache_bytes=1 << 20, **STATE).batch(0)
        assert (batch["action"][:, 0] == raw["actions"][batch["step_id"]]).all()


LEAVING = """
import datetime, json, sys, pipelines, trackway
from trackway.data.storage.bucket import _RETRIES
_RETRIES |= dict(max_retries=10**6, retry_timeout=datetime.timedelta(days=1))

def main():
    data = trackway.load(json.loads(sys.argv[1]))
    input("open\\n")
    batches = {batches}
    for _ in range(int(sys.argv[2])):
        next(batches)
    input("read\\n")
    return batches

{keep}main()
"""


@pytest.mark.parametrize(
    ("batches", "keep"),
    [
        ("data.batches()", "kept = "),
        pytest.param("data.batches()", "", marks=pytest.mark.long),
        pytest.param("pipelines.batches(data)", "", marks=pytest.mark.long),
        pytest.param("pipelines.batches(data)", "kept = ", marks=pytest.mark.long),
        pytest.param("pipelines.feed(data).as_numpy_iterator()", "kept = ", marks=pytest.mark.long),
    ],
)
def test_a_process_exits_cleanly_while_its_reads_wait_for_a_dead_server(folder, batches, keep):
    def config(usual, rare):
        datasets = {"a": {"path": usual, "weight": 20}, "b": {"path": rare}}
        return CAMERA | {
            "datasets": datasets,
            "order": "global",
            "shuffle_bytes": 1,
            "batch_size": 1,
        }

    near = trackway.load(config(str(folder), str(folder)))
    stuck = next(step for step in itertools.count() if near.batch(step)["dataset_id"].any())
    with serve() as bucket:
        urls = bucket.upload(folder), bucket.upload(folder)
        script = LEAVING.format(batches=batches, keep=keep)
        with started("-c", script, json.dumps(config(*urls)), stuck) as child:
            assert child.stdout.readline() == "open\n", child.stderr.read()
            bucket.fail(DROP, urls[1].removeprefix("s3://lab/"))
            print(file=child.stdin, flush=True)
            assert child.stdout.readline() == "read\n", child.stderr.read()
            bucket.close()
            said = child.communicate("\n", timeout=60)[1]  # Its retries would last a day.
    assert child.returncode == 0 and "Traceback" not in said, said


@pytest.mark.long
def test_a_killed_run_resumes_from_a_bucket_to_the_weights_of_a_disk(bucket, url, folder, tmp_path):
    settings = {"steps": 300, "save_freq": 20, "tensorboard": False, "curves": False}
    settings |= {"network.hidden_dims": [4], "network.encoder.channels": [2], "data.order": "runs"}
    settings |= {f"data.{key}": value for key, value in RUNS.items()}

    def command(name, data):
        flags = [f"--config.{key}={json.dumps(value)}" for key, value in settings.items()]
        return "-m", "train.bc", "--path", tmp_path, "--name", name, "--data", f"d={data}", *flags

    bucket.fail(503, SHARDS, every=7)
    with started(*command("killed", url)) as child:
        while not (tmp_path / "killed/checkpoints/20").exists():
            assert child.poll() is None, child.stderr.read()
            time.sleep(0.01)
    assert child.returncode == -signal.SIGKILL
    assert not (tmp_path / "killed/checkpoints/300").exists()
    assert "Resuming" in run("python", *command("killed", url)).stderr
    run("python", *command("whole", folder))
    assert_same(*(trackway.load_policy(tmp_path / name).params for name in ("killed", "whole")))


def test_a_read_ahead_that_failed_is_made_again_when_it_is_needed(url, folder):
    far, near = pair(url, folder, **RUNS | {"batch_size": 1})
    far.expect(0)
    far.batch(0)
    for cursor in far.schedule._read_ahead._cursors.values():
        for read in cursor.reads:
            read.hold = Future()
            read.hold.set_exception(BucketError("The server was away."))
    assert_same([far.batch(step) for step in range(1, 9)], take(near.batches(1), 8))

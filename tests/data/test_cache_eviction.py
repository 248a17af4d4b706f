"""The cache stays within its limit, and evicts only its own entries that nothing uses."""

import errno
import fcntl
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trackway
from tests.support import ROOT, demo, make_dataset, run
from trackway import TrackwayError
from trackway.cache import Hold, cached, entry_path, limit, trim
from trackway.data.stats.normalization import Normalizer
from trackway.data.storage.table import Table

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def set_limit(monkeypatch):
    return lambda size: monkeypatch.setenv("TRACKWAY_CACHE_BYTES", str(size))


def write_entry(key, size=1000):
    folder = entry_path("indexes", key)
    folder.mkdir(parents=True)
    (folder / "index-train.zip").write_bytes(bytes(size))
    return folder


def files(cache):
    return {path for path in cache.rglob("*") if path.is_file()}


def test_the_least_recently_used_result_is_evicted_first(set_limit):
    computed = []
    set_limit(2500)
    for key in "abacab":
        assert cached("sizes", key, lambda key=key: computed.append(key) or 1000 * key)[0] == key
    assert "".join(computed) == "abcb"


def test_every_kind_shares_one_limit_and_a_hold_counts_as_use(set_limit):
    first, second = write_entry(1), write_entry(2)
    Hold(first)
    set_limit(2500)
    cached("statistics", "key", lambda: 1000 * "x")
    assert (first.exists(), second.exists()) == (True, False)


def test_the_number_of_entries_is_bounded(cache, monkeypatch):
    monkeypatch.setattr("trackway.cache._MOST_ENTRIES", 3)
    for number in range(5):
        cached("sizes", number, int)
    assert {path.stem for path in files(cache)} == {entry_path("sizes", n).name for n in (2, 3, 4)}


def test_only_what_trackway_wrote_is_evicted(cache, tmp_path, set_limit):
    name = write_entry(1).name
    others = {cache / path for path in ("notes", "indexes/a.json", f"indexes/{name}.png")}
    others |= {cache / "mine" / name, cache / "compiled/my-cache", tmp_path / "linked/file"}
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    entry_path("indexes", 2).symlink_to(tmp_path / "linked")
    (entry_path("indexes", 1) / "link").symlink_to(tmp_path / "linked")
    set_limit(0)
    trim()
    assert files(tmp_path) == others and entry_path("indexes", 2).is_symlink()


def test_another_processs_work_is_spared_until_that_is_killed(cache, set_limit):
    code = """
from trackway.cache import entry_path
from trackway.data.storage.table import Table

def episodes(then):
    yield {"x": __import__("numpy").ones(10_000)}
    then()

kept = entry_path("transforms", 1)
Table.kept(kept, episodes(lambda: Table.temporary(kept.parent, episodes(lambda: input("ready\\n")))))
"""
    set_limit(0)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, **pipes) as writer:
        assert writer.stdout.readline() == b"ready\n"
        trim()
        assert len(list(cache.glob("transforms/*/0"))) == 2
        writer.kill()
    trim()
    assert not list(cache.glob("*/*"))


def noisy(trajectory):
    return trajectory | {"action": trajectory["action"] + np.random.default_rng().random()}


def test_a_running_loader_keeps_its_transform_for_its_workers(cache, tmp_path, set_limit):
    dataset = {"path": make_dataset(tmp_path / "d", [demo(5)]), "transform": noisy}
    set_limit(0)
    data = trackway.load({"datasets": {"d": dataset | {"cache_key": "once"}}})
    trim()
    copy = pickle.loads(pickle.dumps(data))
    np.testing.assert_array_equal(copy.batch(0)["action"], data.batch(0)["action"])


def test_tables_open_whole_while_others_evict_them(cache, set_limit):
    def last_value(number):
        table = Table.kept(entry_path("transforms", number), [{"x": np.full(9, number)}])
        trim()
        return table.read("x", np.array([0]), np.array([[8]])).item()

    set_limit(0)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(last_value, [0, 1, 2] * 40)) == [0, 1, 2] * 40
    trim()
    assert not files(cache)


def test_without_locks_only_old_entries_are_evicted(monkeypatch, set_limit):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    old, recent = write_entry(1), write_entry(2)
    for folder in (old, recent):
        os.utime(folder, (0, 0))
    Hold(recent)
    set_limit(0)
    trim()
    assert (old.exists(), recent.exists()) == (False, True)


def test_a_trainer_evicts_compiled_code(cache, set_limit):
    code = """
import jax, os
from train.common.cli import cache_compiled_code

cache_compiled_code()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(abs)(1.0)
print(len(os.listdir(jax.config.jax_compilation_cache_dir)))
"""
    set_limit(0)
    assert int(run("python", "-c", code).stdout) > 0 and not files(cache)


@pytest.mark.parametrize(
    ("text", "size"), [("", 20 * 10**9), ("123", 123), ("1.5 GB", 1_500_000_000), ("2MiB", 2 << 20)]
)
def test_the_limit_takes_units(set_limit, text, size):
    set_limit(text)
    assert limit() == size


@pytest.mark.parametrize("text", ["lots", "-1", "1,000", "5 apples", "1e9"])
def test_a_limit_that_is_no_size_is_refused(set_limit, text):
    set_limit(text)
    with pytest.raises(TrackwayError, match=f"TRACKWAY_CACHE_BYTES is '{text}'"):
        cached("sizes", "key", int)


def test_normalising_episodes_of_many_lengths_keeps_few_tables():
    normalizer = Normalizer(np.array([[1.0], [2.0], [-9.0], [9.0]]))
    for length in [*range(1, 40), 1]:
        assert (normalizer.normalize(np.full((1, length, 1), 5, np.float32)) == 2).all()
    assert len(normalizer._tiled) <= 16

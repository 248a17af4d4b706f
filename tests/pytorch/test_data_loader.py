"""What PyTorch's `DataLoader` makes of our batches, in each kind of worker."""

import os
import re
import threading
import time

import numba
import numpy as np
import pytest
import torch
from numba.core.compiler_lock import global_compiler_lock
from torch.utils.data import DataLoader
from train_torch import Batches

import trackway
from tests.support import ROOT, assert_same, demo, make_dataset, smooth_frames
from tests.support.foreign import varied_rlds
from trackway.trees import flatten

# PyTorch warns of a read-only array, once in each process.
pytestmark = pytest.mark.filterwarnings("error:The given NumPy array")

STEPS = 12  # More than there are spare image buffers, or batches that a worker makes ahead.
EVERYTHING = {
    "batch_size": 8,
    "n_obs": 2,
    "n_action": 3,
    "scales": [1, 2],
    "images": {"front": [16, 16], "depth": [8, 8]},
    "augment": {"scale_range": [0.6, 1.0], "brightness": 0.2},
    "image_cache_bytes": 1 << 20,
    "goal": {},
    "language": True,
    "extra": ["reward"],
}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """Two that lack some of each other's fields, so that batches have every mask."""
    root = tmp_path_factory.mktemp("data_loader")
    depth = np.random.default_rng(0).integers(0, 3000, (9, 16, 16), np.uint16)
    episodes = [demo(9, seed, front=smooth_frames(9, seed=seed), depth=depth) for seed in range(3)]
    paths = {"ours": make_dataset(root / "ours", episodes), "theirs": varied_rlds(root)[0]}
    return {name: {"path": str(path)} for name, path in paths.items()}


def test_the_documented_loader_gives_each_steps_batch(datasets):
    section = (ROOT / "docs/own-loop.md").read_text().split("## PyTorch")[1]
    names = {"config": {"datasets": {"ours": datasets["ours"]}, "batch_size": 8}}
    exec(re.search(r"```python\n(.*?)```", section, re.S)[1], names)
    data = trackway.load(names["config"])
    expected = [data.batch(step)["action"] for step in range(100)]
    np.testing.assert_array_equal(torch.stack(names["actions"]), expected)


def through_loader(data, start_method):
    workers = {"num_workers": 2, "multiprocessing_context": start_method, "timeout": 120}
    options = workers if start_method else {}
    return list(DataLoader(Batches(data, 1, 2), batch_size=None, sampler=range(STEPS), **options))


@pytest.mark.parametrize("start_method", [None, "fork", "spawn"])
def test_workers_give_each_steps_batch_as_tensors_that_stay_as_they_are(datasets, start_method):
    data = trackway.load({"datasets": datasets, **EVERYTHING})
    data.batch(0)  # A fork then comes after numba's kernels and the decoding threads have run.
    batches = through_loader(data, start_method)
    assert len(batches) == STEPS
    for step, batch in enumerate(batches):
        expected = data.batch(step, 1, 2)
        assert_same(batch, expected)
        assert all(type(text) is str for text in batch.pop("language_instruction"))
        for key, tensor in flatten(batch).items():
            assert tensor.numpy().dtype == flatten(expected)[key].dtype, key


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"transitions": True, "sequences": True, "n_action": 2},
        {"images": {"front": [16, 16]}, "augment": {"on_device": True, "brightness": 0.2}},
        EVERYTHING | {"language": False},
    ],
    ids=["plain", "transitions", "on_device", "everything"],
)
@pytest.mark.parametrize("names", [["ours"], ["ours", "theirs"]], ids=["alone", "mixed"])
def test_tensors_may_be_changed_in_place(datasets, names, settings):
    config = {"datasets": {name: datasets[name] for name in names}, "batch_size": 8, **settings}
    data = trackway.load(config)
    for batch in through_loader(data, None):
        for tensor in flatten(batch).values():
            tensor.zero_()
    assert_same(through_loader(data, None), through_loader(trackway.load(config), None))


def test_a_processors_inputs_become_tensors_that_may_be_changed_in_place(datasets, tmp_path):
    data = trackway.load({"datasets": datasets, **EVERYTHING, "goal": None, "language": False})
    data.save_processor(tmp_path)
    first, second = (trackway.load_processor(tmp_path, "ours") for _ in range(2))
    observation = {
        key.removeprefix("observation/"): v for key, v in data.example("ours")[0].items()
    }
    for _ in range(3):
        inputs = first.preprocess(observation)
        assert_same(inputs, second.preprocess(observation))
        for array in flatten(inputs).values():
            torch.as_tensor(array).zero_()


def test_a_forked_worker_names_a_shard_that_was_cut_short(tmp_path):
    data = trackway.load({"datasets": {"d": {"path": make_dataset(tmp_path / "d", [demo(900)])}}})
    os.truncate(next(tmp_path.glob("d/*.tfrecord*")), 0)
    with pytest.raises(trackway.TrackwayError, match="was cut short"):
        through_loader(data, "fork")


def test_a_fork_waits_for_a_thread_that_is_loading_a_kernel():
    """As the threads of `data.batches` do. The worker would wait for their lock for ever."""
    import trackway.data.indexed  # noqa: F401

    def load_kernel():
        with global_compiler_lock:
            is_loading.set()
            time.sleep(0.5)

    is_loading = threading.Event()
    threading.Thread(target=load_kernel).start()
    is_loading.wait()
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 30}
    assert list(DataLoader([1], None, collate_fn=numba.njit(lambda x: x + 1), **options)) == [2]

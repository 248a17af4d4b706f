"""RLDS with fixed sequences, and as envlogger writes it, in both feeds."""

import numpy as np
import pytest

import trackway
from pipelines.stream.trajectories import Trajectories
from tests.support.foreign import envlogger_rlds, sequences_rlds
from trackway.data.config import DatasetConfig
from trackway.data.storage.scan import open_index
from trackway.data.storage.schema import read_schema


@pytest.fixture
def folder(tmp_path):
    return sequences_rlds(tmp_path)


def streamed(folder):
    return list(Trajectories("d", DatasetConfig(str(folder))).dataset("train").as_numpy_iterator())


def test_fixed_sequences_are_fields(folder):
    config = {"datasets": {"d": {"path": folder}}, "normalize": "none"}
    batch = trackway.load(config | {"state": {"grid": {}, "joints": {}}}).batch(0)
    for state, action in zip(batch["observation"]["state"], batch["action"], strict=True):
        step = int(action[0, 0])
        assert state[0].tolist() == [*range(600 * step, 600 * step + 600, 100), step, 1, 2]
    [(trajectory, _)] = streamed(folder)
    assert trajectory["observation"]["joints"].tolist() == [[t, 1, 2] for t in range(4)]


def test_an_index_without_sequences_is_kept(folder, caplog):
    open_index(folder, "train", read_schema(folder).without_sequences())
    before = (folder / "index-train.zip").read_bytes()
    batch = trackway.load({"datasets": {"d": {"path": folder}}, "normalize": "none"}).batch(0)
    heights = batch["observation"]["state"][:, 0, 0]
    np.testing.assert_array_equal(2 * heights + 0.5, batch["action"][:, 0, 0])
    assert (folder / "index-train.zip").read_bytes() == before and "joints" in caplog.text


def test_envlogger_fillers_are_no_samples(tmp_path):
    folder = envlogger_rlds(tmp_path / "log", ["terminal", "cut", "timeout"])
    assert open_index(folder, "train", read_schema(folder)).has_filler.all()
    assert all(episode["has_filler"] for _, episode in streamed(folder))

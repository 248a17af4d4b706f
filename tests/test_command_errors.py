"""Bad input gives one clear line and a non-zero exit, and leaves nothing behind."""

import numpy as np
import pytest

from tests.support import assert_one_line_error, demo, make_dataset, run, write_demos, write_hdf5


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("errors") / "arm", [demo(20)])


@pytest.mark.long
@pytest.mark.parametrize(
    ("source", "flags", "words"),
    [
        ("absent.hdf5", [], ["absent.hdf5", "does not exist"]),
        ("other.hdf5", [], ["no known format", "--format"]),
        ("raw.hdf5", ["--format", "nope"], ["Unknown format 'nope'", "d4rl_hdf5"]),
        ("raw.hdf5", ["--config.chnuk=4"], ["'chnuk'", "'chunk'"]),
        ("raw.hdf5", ["--scales", "1,0"], ["scales", "greater than 0"]),
        ("raw.hdf5", ["--observation", "qpos"], ["'qpos'", "state"]),
        ("raw.hdf5", ["--wokers", "2"], ["--wokers", "--workers", "trackway convert --help"]),
        ("raw.hdf5", ["--runner=DataflowRunner"], ["lone `--`"]),
        ("raw.hdf5", ["--", "--val-fraction", "0.2"], ["--val-fraction", "before the lone"]),
    ],
)
def test_convert_names_bad_input_in_one_line(tmp_path, source, flags, words):
    write_demos(tmp_path / "raw.hdf5", [demo(5)])
    write_hdf5(tmp_path / "other.hdf5", {"temperatures": np.zeros(4)})
    result = run("trackway", "convert", tmp_path / source, tmp_path / "out", *flags, check=False)
    assert_one_line_error(result, *words)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--data", "absent"], ["absent", "does not exist"]),
        (["--config.stpes=3"], ["'stpes'", "'steps'"]),
        (["--config.data.datasets.leg.weight=2"], ["data.datasets.leg", "arm"]),
        (["--config.data.batch_size=30"], ["30", "4 devices", "32"]),
    ],
)
@pytest.mark.long
def test_train_names_bad_input_in_one_line(tmp_path, dataset, flags, words):
    result = run(
        *("python", "-m", "train.bc", "--data", dataset, "--path", tmp_path / "runs", *flags),
        env={"JAX_NUM_CPU_DEVICES": "4"},
        check=False,
    )
    assert_one_line_error(result, *words)
    assert not (tmp_path / "runs").exists()


def test_training_with_no_data(tmp_path):
    result = run("python", "-m", "train.bc", "--path", tmp_path, check=False)
    assert_one_line_error(result, "no data", "--data")


@pytest.mark.long
def test_evaluate_and_record_name_bad_input_in_one_line(tmp_path):
    assert_one_line_error(
        run("python", "-m", "train.evaluate", tmp_path, check=False), "no checkpoint"
    )
    result = run(
        "python", "-m", "train.record", tmp_path / "x.hdf5", "--env", "Pendulum-v1", check=False
    )
    assert_one_line_error(result, "no oracle")
    assert not list(tmp_path.iterdir())

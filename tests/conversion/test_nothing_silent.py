"""Doubled sources, absent data and idle settings, through a whole conversion."""

import json
import shutil

import h5py
import numpy as np
import pytest
import zarr

from pipelines.commands.convert import _uneven_hold_out
from pipelines.conversion.idle_settings import idle_settings
from pipelines.conversion.planning import _hold_out
from pipelines.conversion.settings import Settings
from pipelines.conversion.source import Rejected, Source
from pipelines.conversion.work import Contents, Planned
from pipelines.sources.formats import Format
from tests.support import convert, demo, read_episodes, write_demos
from tests.support.lerobot import edit_rows, write_lerobot
from trackway.config import parse
from trackway.data.storage.schema import Field, Schema

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 12345\n"


def test_a_link_is_read_once_and_a_copy_is_reported(tmp_path, caplog):
    raw = tmp_path / "raw"
    first = write_demos(raw / "day/a.h5", [demo(4, 0), demo(4, 1)])
    (raw / "current").symlink_to("day")
    manifest = convert(raw, tmp_path / "out", delta_fields=["state"])
    assert [episode["file"] for episode in manifest["episodes"]] == ["day/a.h5"] * 2
    assert "current/a.h5 is day/a.h5" in caplog.text and "without `scales`" in caplog.text
    shutil.copy(first, raw / "b.h5")
    [warning] = convert(raw, tmp_path / "out", delta_fields=["state"])["warnings"]
    assert warning["episodes"] == [2, 3] and "demo_0 of day/a.h5" in warning["text"]


@pytest.mark.parametrize(("episodes", "held"), [(1, 0), (2, 1), (10, 1)])
def test_a_small_val_fraction_holds_out_one_episode(episodes, held):
    planned = [Planned(n, "a", str(n), "train", 4) for n in range(episodes)]
    assert sum(episode.split == "val" for episode in _hold_out(planned, 0, 0.001)) == held


@pytest.mark.parametrize(("held", "is_explained"), [(2, False), (3, False), (5, True), (1, True)])
def test_a_val_split_far_from_its_fraction_is_explained(held, is_explained):
    splits = {"train": {"episodes": 11 - held}, "val": {"episodes": held}}
    assert (f"held out {held} of 11" in "".join(_uneven_hold_out(splits, 0.2))) == is_explained
    assert not _uneven_hold_out(splits, 0)


def test_episodes_that_the_source_moves_to_another_split_are_named(tmp_path, caplog):
    raw = write_demos(tmp_path / "a.h5", [demo(4, 0), demo(4, 1)])
    convert(raw, tmp_path / "plain")
    convert(raw, tmp_path / "drawn", val_fraction=0.5)
    raw.touch()
    convert(raw, tmp_path / "drawn", val_fraction=0.5)
    assert "moved" not in caplog.text
    with h5py.File(raw, "a") as file:  # as robomimic's split_train_val.py does
        file["mask/train"], file["mask/valid"] = [b"demo_0"], [b"demo_1"]
    assert list(convert(raw, tmp_path / "plain")["splits"]) == ["train"]
    assert "demo_1 from train to val" in caplog.text


@pytest.mark.parametrize(
    ("settings", "camera", "warning"),
    [
        ({"val_fraction": 0.1}, None, "held out no episode"),
        ({"rename": {"actions": "torque"}}, None, "`rename` does nothing"),
        ({"images": {"*": {"size": [8, 8]}}}, None, "no camera"),
        ({"images": {"top": {"quality": 50}}}, "png", "stored as PNG"),
        ({"images": {"*": {"quality": 50}}, "rename": {"cam": "top"}}, "jpeg", ""),
    ],
)
def test_settings_that_do_nothing_are_reported(settings, camera, warning):
    steps = {"observation/top": Field((8, 8, 3), "uint8", camera)} if camera else {}
    said = " ".join(idle_settings(parse(Settings, settings), Schema(steps, {}), ["train"]))
    assert warning in said and bool(said) == bool(warning)


def test_any_format_names_a_pointer_or_a_link_to_nothing(tmp_path):
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta/info.json").write_text('{"codebase_version": "v2.1"}')
    for name in ("a.zarr.zip", "meta/episodes.jsonl"):
        (tmp_path / name).write_text(POINTER)
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a.csv").symlink_to("gone.csv")
    for name, file, message in [
        ("diffusion_policy_zarr", "a.zarr.zip", r"a\.zarr\.zip is a Git LFS pointer"),
        ("lerobot_dataset", ".", "is a Git LFS pointer"),
        ("table_logs", "sub/a.csv", r"a link to gone\.csv"),
    ]:
        with pytest.raises(Rejected, match=message):
            Source(str(tmp_path), Format.find(name), Settings()).entries(file)


def test_an_earlier_dataset_that_observed_a_clock_takes_an_append(tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/a.csv").write_text("elapsed,x,action\n0,1,5\n0.5,2,6\n")
    convert(tmp_path / "raw", tmp_path / "out", observation=["elapsed", "x"], exclude=["timestamp"])
    path = tmp_path / "out/receipts/plan.json"
    plan = json.loads(path.read_text())  # Make it the plan that 0.1.0 wrote with no settings.
    del plan["contents"]["names"]
    plan["settings"] |= {"observation": [], "exclude": []}
    path.write_text(json.dumps(plan))
    (tmp_path / "raw/b.csv").write_text("elapsed,x,action,next_x,next_elapsed\n7,3,5,4,8\n")
    convert(tmp_path / "raw", tmp_path / "out")
    assert read_episodes(tmp_path / "out")[1]["observation/elapsed"].tolist() == [7]


@pytest.mark.parametrize(
    ("labelled", "keep", "is_stored"),
    [(2, [], True), (7, [], True), (6, [], False), (6, ["language_instruction"], True)],
)
def test_an_instruction_may_come_with_a_later_episode(tmp_path, labelled, keep, is_stored):
    (raw := tmp_path / "raw").mkdir()
    for number in range(8):
        label = {"language_instruction": "wave"} if number == labelled else {}
        np.savez(raw / f"{number}.npz", obs=[[number], [9.0]], actions=[[1.0], [2]], **label)
    manifest = convert(raw, tmp_path / "out", keep=keep)
    texts = [list(own.get("language_instruction", [])) for own in read_episodes(tmp_path / "out")]
    if is_stored:
        assert texts == [[b"wave" * (number == labelled)] * 2 for number in range(8)]
        assert not manifest["warnings"] and not manifest["unused_fields"]
    else:
        [warning] = manifest["warnings"]
        assert warning["episodes"] == [6] and "keep=language_instruction" in warning["text"]
        assert texts == [[]] * 8 and manifest["unused_fields"] == ["language_instruction"]


def as_begun_earlier(source, name, *observed, actions=()):
    """The first episode, and every entry's name, for a dataset of version 0.1.0 with these fields."""
    steps = dict.fromkeys((f"observation/{key}" for key in observed), Field((), "float32"))
    contents = Contents(Schema(steps, {}), dict.fromkeys(actions, 1), [], [], 1, 1)
    reader = Source(str(source.parent), Format.find(name), Settings())
    reader.read_for(contents)
    names = [entry.name for entry in reader.entries(source.name)[0]]
    return reader.steps(source.name, names[0], None), names


def test_an_earlier_dataset_goes_on_with_its_own_reading_of_a_logger(tmp_path):
    rows, path = np.float32([0, 1, 2, 3]), tmp_path / "a.npz"
    np.savez(path, x=rows, action=rows, reward=rows, discount=rows + 1)
    steps, _ = as_begun_earlier(path, "flat_arrays", "x", "discount")
    assert steps.columns["action"].ravel().tolist() == [0, 1, 2, 3]
    assert "observation/discount" in steps.fields and "new folder" in steps.warnings[0]
    np.savez(path, obs=rows, next_obs=np.float32([1, 9, 3, 4]), action=rows + 1)
    steps, names = as_begun_earlier(path, "flat_arrays", "state")
    assert names == ["0"] and steps.length == 5 and "new folder" in steps.warnings[0]
    np.savez(path, obs=rows, next_obs=rows + 1, action=rows + 1)
    assert not as_begun_earlier(path, "flat_arrays", "state")[0].warnings


def test_an_earlier_dataset_keeps_the_fields_that_are_now_left_out(tmp_path):
    store = zarr.open_group(str(tmp_path / "a.zarr"), mode="w", zarr_format=2)
    store["data/x"] = store["data/robot0_demo_end_pose"] = np.ones((3, 6))
    store["meta/episode_ends"] = np.array([3])
    steps, _ = as_begun_earlier(tmp_path / "a.zarr", "diffusion_policy_zarr", "x")
    assert "observation/robot0_demo_end_pose" in steps.fields
    root = write_lerobot(tmp_path / "b", [3], "v3.0", rollovers={})
    edit_rows(root, lambda table: table.append_column("action_is_pad", [[False] * 3]))
    info = json.loads((root / "meta/info.json").read_text())
    info["features"]["action_is_pad"] = {"dtype": "bool", "shape": [1]}
    (root / "meta/info.json").write_text(json.dumps(info))
    steps, _ = as_begun_earlier(
        root, "lerobot_dataset", "state", actions=["action", "action_is_pad"]
    )
    assert list(steps.action_fields) == ["action", "action_is_pad"]
    assert "takes in action_is_pad" in steps.warnings[0]

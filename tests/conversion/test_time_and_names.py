"""A dataset's rate, timestamps and names, whatever reader gives them."""

import json
import shutil

import numpy as np
import pytest

from pipelines.conversion import timing
from pipelines.conversion.settings import Settings
from pipelines.conversion.steps import Steps
from pipelines.sources import Episode
from tests.support import ROOT, convert, read_episodes
from tests.support.commands import inspect
from tests.support.lerobot import edit_info, edit_rows, write_lerobot
from trackway import TrackwayError
from trackway.data.storage.schema import Schema

TENTHS = np.arange(8) / 10
STATE = "observation/state"


def steps_of(settings=None, **members):
    members = {"observation": np.arange(24.0).reshape(8, 3), "action": np.zeros((8, 1))} | members
    return Steps(Episode(**members), Settings(**settings or {}), False)


def joined_to(first, steps):
    steps.conform(Schema(first.fields, {}), first.action_fields)
    steps.align(first.names)
    return steps


def assert_warns(warnings, text):
    assert [text in warning for warning in warnings] == ([True] if text else []), warnings


@pytest.mark.parametrize(("fps", "decimals"), [(30, 2), (60, 2), (45, 2), (30, 3), (120, 3)])
def test_rounded_timestamps_give_the_true_rate(fps, decimals):
    seconds = np.round(np.arange(300) / fps, decimals)
    assert timing.episode_rate(None, None, seconds) == (pytest.approx(fps, rel=2e-3), [])
    assert timing.episode_rate(fps, None, seconds) == (fps, [])
    assert timing.usual_rate(np.delete(seconds, range(100, 130))) == pytest.approx(fps, rel=4e-3)


def test_an_unnamed_action_beside_a_reordered_state_is_named():
    first, second = (
        steps_of(action=np.zeros((8, 3)), names={"state": list(order)}) for order in ("abc", "cab")
    )
    assert (
        "action has no names, so it was not reordered as" in joined_to(first, second).warnings[-1]
    )


@pytest.mark.parametrize(
    ("requested", "stated", "seconds", "fps", "warning"),
    [
        (None, None, None, None, None),
        (15, None, None, 15, None),
        (None, 20, None, 20, None),
        (None, None, TENTHS + 1.7e9, 10, None),
        (None, 10.2, TENTHS, 10.2, None),
        (5, 20, None, 5, "The source has 20 fps, and 5 is stored"),
        (5, None, TENTHS, 5, "The source has 10 fps, and 5 is stored"),
        (None, 5, TENTHS, 5, "about 10 fps, and the source says 5"),
        (None, 30, TENTHS, 30, "about 10 fps, and the source says 30"),
        (10, 30, TENTHS, 10, None),
        (None, None, TENTHS + (TENTHS > 0.35), 10, "1 gap, of up to 1.1 s"),
        (None, None, np.minimum(TENTHS, 0.6), 10, "stand still or run backwards at 1 step"),
        (None, None, np.where(TENTHS, TENTHS, np.nan), 10, "not finite"),
        (None, np.nan, None, None, "is ignored"),
        (None, -1, TENTHS, 10, "is ignored"),
    ],
)
def test_the_rate_is_the_users_or_the_sources_or_the_timestamps(
    requested, stated, seconds, fps, warning
):
    steps = steps_of({"fps": requested}, fps=stated, timestamps=seconds)
    assert steps.fps == fps
    assert_warns(steps.warnings, warning)
    np.testing.assert_array_equal(steps.columns.get("timestamp"), seconds)


@pytest.mark.parametrize(
    ("requested", "rates", "fps", "warning", "about"),
    [
        (None, [None, None], None, None, None),
        (None, [29.97, 30, 30.2], 30, None, None),
        (None, [30, 10], None, "10 to 30 fps", []),
        (None, [30, None], 30, "It has no rate", [1]),
        (10, [None, 30, 10], 10, "The source has 30 fps", [1]),
    ],
)
def test_a_dataset_has_the_rate_that_its_episodes_share(requested, rates, fps, warning, about):
    rate, warned = timing.dataset_rate(requested, dict(enumerate(rates)), False)
    assert (rate, next(iter(warned.values()), None)) == (fps, about)
    assert_warns(warned, warning)


def test_timestamps_are_listed_as_not_stored_only_when_excluded():
    members = {"timestamps": TENTHS, "extra": {"timestamp": np.float32(TENTHS)}}
    assert steps_of(**members).unused == []
    assert steps_of({"keep": ("timestamp",)}, **members).fields["timestamp"].dtype == "float32"
    steps = steps_of({"exclude": ("timestamp",)}, timestamps=TENTHS)
    assert (steps.fps, steps.idle_exclusions, "timestamp" in steps.fields) == (10, set(), False)


def test_keep_is_reported_where_every_field_is_stored():
    steps = Steps(Episode(TENTHS, extra={"cost": TENTHS}), Settings(keep=("force",)), True)
    assert "cost" in steps.fields
    assert_warns(steps.warnings, "`keep` does nothing")


def test_a_final_observation_may_lack_its_timestamp():
    steps = steps_of(action=np.zeros(7), has_final_observation=True, timestamps=TENTHS[:7])
    np.testing.assert_array_equal(steps.columns["timestamp"], [*TENTHS[:7], np.nan])
    with pytest.raises(TrackwayError, match="6 rows"):
        steps_of(timestamps=TENTHS[:6])


def test_an_untimed_final_observation_is_no_fault_downstream(tmp_path):
    rows = np.float32(np.sin(np.arange(9)))[:, None]
    arrays = {"obs": rows[:-1], "next_obs": rows[1:], "actions": rows[1:] / 2, "time": TENTHS}
    np.savez(tmp_path / "a.npz", **arrays)
    for source, out in (("a.npz", "first"), ("first", "again")):
        manifest = convert(tmp_path / source, tmp_path / out)
        assert (manifest["fps"], manifest["warnings"]) == (10, [])
        times = read_episodes(tmp_path / out)[0]["timestamp"]
        np.testing.assert_array_equal(times, [*TENTHS, np.nan])
    report = inspect(tmp_path / "again")
    assert report["fps"] == 10 and "timestamp" not in json.dumps(report["findings"])


def test_timestamps_that_only_some_episodes_have_are_reported():
    steps = joined_to(steps_of(timestamps=TENTHS), steps_of())
    assert np.isnan(steps.columns["timestamp"]).all()
    assert_warns(steps.warnings, "NaN is stored")
    steps = joined_to(steps_of(), steps_of(timestamps=TENTHS))
    assert "timestamp" not in steps.fields
    assert_warns(steps.warnings, "not stored")


@pytest.mark.parametrize(
    ("names", "first_row", "warning"),
    [
        ("abc", [0, 1, 2], None),
        ("cab", [1, 2, 0], "put in order"),
        (["c ", " a", "b"], [1, 2, 0], "put in order"),
        ("xyz", [0, 1, 2], "x, y, z, and the other episodes' are a, b, c"),
        ("abz", [0, 1, 2], "paired by position"),
        (None, [0, 1, 2], "have no names"),
    ],
)
def test_names_are_aligned_or_reported(names, first_row, warning):
    steps = steps_of(names={"state": list(names)} if names else {})
    joined_to(steps_of(names={"state": list("abc")}), steps)
    assert steps.columns[STATE][0].tolist() == first_row
    assert_warns(steps.warnings, warning)


@pytest.mark.parametrize("names", ["baz", "aab"])
def test_names_that_put_two_joints_in_one_column_are_refused(names):
    with pytest.raises(TrackwayError, match="different joints"):
        joined_to(steps_of(names={"state": list("abc")}), steps_of(names={"state": list(names)}))


def test_names_of_the_wrong_number_are_not_stored():
    steps = steps_of(names={"state": ["a", "b"]})
    assert not steps.names
    assert_warns(steps.warnings, "3 values and 2 names")


def test_an_action_is_aligned_by_its_parts_and_then_by_their_names():
    arm, grip = np.tile([1.0, 2], (8, 1)), np.full(8, 3.0)
    first = steps_of(action={"arm": arm, "grip": grip}, names={"arm": ["a", "b"]})
    steps = steps_of(action={"grip": grip, "arm": arm[:, ::-1]}, names={"arm": ["b", "a"]})
    assert first.names == {"action": ["a", "b", "grip"]}
    assert joined_to(first, steps).columns["action"][0].tolist() == [1, 2, 3]


def test_a_stored_dataset_takes_an_append_and_then_a_rate(tmp_path):
    stored = ROOT / "tests/stored/v1"
    out = shutil.copytree(stored / "corridor", tmp_path / "out")
    (raw := tmp_path / "raw").mkdir()
    before = json.loads((out / "manifest.json").read_text())
    for count, name, fps in ((2, "more.hdf5", None), (3, "most.hdf5", 20)):
        for file in ("corridor.hdf5", name):
            shutil.copy(stored / "corridor.hdf5", raw / file)
        manifest = convert(raw, out, **before["settings"], fps=fps)
        assert manifest["episodes"][: len(before["episodes"])] == before["episodes"]
        assert len(manifest["episodes"]) == count * len(before["episodes"])
        assert (manifest["fps"], manifest["names"]) == (fps, {})
        assert_warns([warning["text"] for warning in manifest["warnings"]], "repeats an earlier")
    with pytest.raises(TrackwayError, match=r"fps=20.*fps=10"):
        convert(raw, out, **before["settings"], fps=10)


def test_a_dataset_from_before_rates_gains_no_fields_and_asks_for_its_rate(tmp_path):
    raw, out = tmp_path / "raw", tmp_path / "out"

    def record(name, names):
        root = write_lerobot(raw / name, [3 + (name == "b")], "v3.0", rollovers={})
        return edit_info(root, {"observation.state": {"names": list(names)}})

    # Without a rate or timestamps, and then without `names`, it is as an earlier version left it.
    edit_rows(edit_info(record("a", "xy"), fps=None), lambda table: table.drop_columns("timestamp"))
    convert(raw, out)
    plan = json.loads((out / "receipts/plan.json").read_text())
    del plan["contents"]["names"]
    (out / "receipts/plan.json").write_text(json.dumps(plan))
    record("b", "yx")
    manifest = convert(raw, out)
    assert manifest["fps"] is None
    assert_warns([warning["text"] for warning in manifest["warnings"][:1]], "pass --fps 30")
    manifest = convert(raw, out, fps=30)
    assert manifest["fps"] == 30
    assert_warns([warning["text"] for warning in manifest["warnings"]], "put in order")
    assert read_episodes(out)[1][STATE][1].tolist() == [-1, 1]
    assert ["timestamp" in episode for episode in read_episodes(out)] == [False, False]

"""`trackway inspect` sees a dataset as its edits leave it, and writes its findings as edits."""

import json

import numpy as np
import pytest

import trackway
from tests.inspection.robots import arm, joined, waiting
from tests.support import demo, make_dataset
from tests.support.commands import inspect, page_content, trackway_prints
from trackway import TrackwayError
from trackway.inspection.findings import Case, Finding


@pytest.fixture(scope="module")
def episodes():
    """Each has 60 steps of motion. A filler step follows when they are converted."""
    rng = np.random.default_rng(0)
    made = [arm(rng, 60, 3) for _ in range(16)]
    made[1] = waiting(made[1], before=20)
    made[2] = waiting(made[2], after=30)
    made[3] = waiting(made[3], 15, 25)
    made[4] = joined(made[4], arm(rng, 60, 3))
    made[5]["action"][10] = 1e6
    made[7] = made[6]
    made[8], made[9], made[10] = (waiting(made[number], after=30) for number in (8, 9, 10))
    made[11] = waiting({key: column[:1] for key, column in made[11].items()}, after=59)
    ends = [np.arange(len(own["state"])) == len(own["state"]) - 1 for own in made]
    return [
        {
            "obs": {"state": np.float32(own["state"])},
            "next_obs": {"state": np.float32([*own["state"][1:], own["state"][-1]])},
            "actions": np.float32(own["action"]),
            "rewards": np.float32({8: end, 9: -np.ones(len(end))}.get(number, 0 * end)),
            "dones": end & (number in (2, 9)),
        }
        for number, (own, end) in enumerate(zip(made, ends, strict=True))
    ]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory, episodes):
    return make_dataset(tmp_path_factory.mktemp("edited") / "arm", episodes, fps=20, val_fraction=0)


def save(path, entries):
    path.write_text(json.dumps({"episodes": entries}))
    return path


def entries(path):
    return {int(number): own for number, own in json.loads(path.read_text())["episodes"].items()}


def places(report):
    return {
        (own["kind"], case["episode_id"]): case["step"]
        for own in report["findings"]
        for case in own["cases"]
    }


def test_findings_become_edits_that_cure_them(dataset, tmp_path, capsys, cache):
    path = tmp_path / "edits.json"
    inspect(dataset, "--write-edits", path)
    said, written = capsys.readouterr().err, entries(path)
    notes = {number: own.pop("note") for number, own in written.items()}
    assert written == {
        1: {"keep": [20, 81], "labels": ["idle_start"]},
        2: {"keep": [0, 60], "labels": ["idle_end"]},
        3: {"keep": [15, 75], "labels": ["idle_start", "idle_end"]},
        4: {"exclude": True, "labels": ["jump"]},
        5: {"exclude": True, "labels": ["outlier"]},
        7: {"exclude": True, "labels": ["duplicate"]},
        8: {"labels": ["idle_end"]},  # Its one reward comes last.
        9: {"labels": ["idle_end"]},  # Its terminal ends its costs.
        10: {"keep": [0, 60], "labels": ["idle_end"]},
        11: {"exclude": True, "labels": ["idle_start"]},  # It never moves.
    }
    assert notes[4].startswith("jump at step 60: observation/state[") and "episode 6" in notes[7]
    assert "excludes 4 more of 16 episodes, trims 4 more, and only labels 2" in said
    assert "2 idle ends left uncut" in said and f"datasets.arm.edits={path}" in said
    assert places(inspect(dataset, "--edits", path)) == {("idle_end", 8): 59, ("idle_end", 9): 59}

    content = path.read_bytes()
    for flags in ([], ["--edits", path]):
        inspect(dataset, "--write-edits", path, *flags)
        assert path.read_bytes() == content and "no new edits" in capsys.readouterr().err

    batch = trackway.load(
        {"datasets": {"d": {"path": dataset, "edits": path}}, "batch_size": 2048}
    ).batch(0)
    assert set(range(16)) - set(batch["episode_id"]) == {4, 5, 7, 11}
    assert set(batch["step_id"][batch["episode_id"] == 3]) == set(range(15, 75))


def test_written_edits_leave_a_persons_decisions_standing(dataset, tmp_path):
    mine = {
        0: {"instruction": "wave", "labels": ["good"], "note": "the best"},
        1: {"keep": [5, 70]},
        2: {"labels": ["slow"], "note": "mine"},
        3: {"labels": ["idle_start", "idle_end"]},  # The trimming was undone.
        4: {"keep": [0, 60]},
        5: {"exclude": False},
        6: {"exclude": True},
    }
    path = save(tmp_path / "edits.json", mine)
    inspect(dataset, "--write-edits", path)
    written = entries(path)
    assert [written[number] for number in (0, 3, 4, 6)] == [mine[n] for n in (0, 3, 4, 6)]
    assert written[1]["keep"] == [5, 70] and 7 not in written
    assert (written[2]["labels"], written[2]["keep"]) == (["slow", "idle_end"], [0, 60])
    assert written[2]["note"].startswith("mine; idle_end at step 59")
    assert written[5].keys() == {"exclude", "labels", "note"} and not written[5]["exclude"]
    inspect(dataset, "--write-edits", path)
    assert entries(path) == written


def test_a_reset_inside_the_kept_steps_excludes_though_an_earlier_one_is_trimmed_off(tmp_path):
    rng = np.random.default_rng(0)
    made = [joined(*(arm(rng, 60) for _ in range(count))) for count in (3, 2, 1, 1, 1, 1, 1, 1)]
    demos = [{"obs": {"state": own["state"]}, "actions": own["action"]} for own in made]
    path = save(tmp_path / "edits.json", {0: {"keep": [70, 180]}})
    inspect(make_dataset(tmp_path / "arm", demos, val_fraction=0), "--write-edits", path)
    assert entries(path)[0]["exclude"] and entries(path)[0]["note"].startswith("jump at step 120")


def test_the_text_gives_its_examples_from_different_episodes():
    cases = [Case(number, "train", "", step, "") for number in (4, 2, 7) for step in (10, 20)]
    assert Finding("jump", None, cases).examples(2) == [cases[0], cases[2]]


def test_edits_beside_the_shards_are_pointed_out_with_the_flag_that_applies_them(tmp_path, caplog):
    dataset = make_dataset(tmp_path / "d", [demo(20)])
    save(tmp_path / "d/edits.json", {0: {"exclude": True}})
    inspect(dataset)
    assert "edits.json is not applied. To apply it, give that path as --edits." in caplog.text


def test_written_edits_take_along_those_that_were_applied_and_skip_what_is_ignored(
    dataset, tmp_path
):
    source, target = save(tmp_path / "a.json", {0: {"exclude": True}}), tmp_path / "b.json"
    inspect(dataset, "--edits", source, "--write-edits", target, "--ignore", "idle_end,jump")
    written = entries(target)
    assert written.keys() == {0, 1, 3, 5, 7, 11} and written[3]["keep"] == [15, 101]
    assert entries(source) == {0: {"exclude": True}}


def test_an_approval_outlives_a_run_that_finds_nothing_in_its_episode(dataset, tmp_path):
    path = save(tmp_path / "edits.json", {4: {"exclude": False}, 0: None})
    inspect(dataset, "--write-edits", path, "--ignore", "jump")
    inspect(dataset, "--write-edits", path)
    assert (entries(path)[4]["exclude"], entries(path)[4]["labels"]) == (False, ["jump"])


def test_two_files_edits_of_one_episode_are_joined(dataset, tmp_path):
    applied = {0: {"exclude": True, "note": "a", "labels": ["x"]}, 4: {"exclude": False}}
    source = save(tmp_path / "a.json", applied | {12: {"keep": [0, 50], "instruction": "a"}})
    target = save(tmp_path / "b.json", {0: {"note": "b"}, 12: {"instruction": "b"}})
    for _ in range(2):
        inspect(dataset, "--edits", source, "--write-edits", target)
        written = entries(target)
        assert written[0] == {"exclude": True, "labels": ["x"], "note": "b; a"}
        assert written[12] == {"keep": [0, 50], "instruction": "b"} and not written[4]["exclude"]


def test_the_exclusion_list_leaves_idle_ends_in(dataset, tmp_path):
    inspect(dataset, "--exclusions", tmp_path / "bad.json")
    assert json.loads((tmp_path / "bad.json").read_text()) == [1, 3, 4, 5, 7, 11]


def test_a_report_is_of_what_the_edits_leave_at_stored_steps(dataset, episodes, tmp_path):
    gone = {number: {"exclude": True} for number in (1, 2, 3, 6, 8, 9, 10, 11)}
    trims = {4: {"keep": [40, 100], "instruction": "wave"}, 5: {"keep": [11, 61]}}
    path, page = save(tmp_path / "edits.json", gone | trims), tmp_path / "page.html"
    report = inspect(dataset, "--edits", path, "--html", page)
    assert places(report) == {("jump", 4): 60} and len(report["findings"]) == 1
    assert report["edits"] == {"excluded": 8, "trimmed": 2, "trimmed_steps": 72, "reworded": 1}
    assert (report["lag"]["steps"], report["lag"]["seconds"]) == (1, 0.05)
    whole = [episodes[number]["actions"] for number in (0, 7, 12, 13, 14, 15)]
    actions = np.vstack([*whole, episodes[4]["actions"][40:100], episodes[5]["actions"][11:]])
    assert report["statistics"]["action"]["count"] == len(actions)
    np.testing.assert_allclose(report["statistics"]["action"]["mean"], actions.mean(0, float))

    content, text = page_content(page), trackway_prints("inspect", dataset, "--edits", path)
    assert "exclude 8 episodes, reword 1, and trim 2 by 72 steps" in content["edits"]
    assert content["edits"] in text and "follows its commands by 1 step (0.05 s)" in text
    assert {own["id"] for own in content["episodes"]}.isdisjoint(gone)
    shown = content["episodes"][0]
    assert (shown["steps"], shown["instructions"]) == (list(range(40, 100)), [[0, "wave"]])
    assert inspect(dataset, "--edits", path, "--episodes", 4)["splits"]["train"]["examined"] == 4


def test_rewording_cures_a_blank_instruction_and_trimming_a_nan(planted, tmp_path):
    changes = {9: {"instruction": "wave"}, 0: {"instruction": " "}, 1: {"keep": [8, 30]}}
    report = inspect(planted[0], "--edits", save(tmp_path / "edits.json", changes))
    found = {own["kind"]: own["episodes"] for own in report["findings"]}
    assert (found["blank_instruction"], found["flags"]) == ([0], [12]) and "non_finite" not in found


def test_edits_that_cannot_be_used_are_refused_and_left_alone(dataset, planted, tmp_path):
    path = tmp_path / "edits.json"
    inspect(dataset, "--write-edits", path)
    content, broken = path.read_bytes(), tmp_path / "broken.json"
    broken.write_text("[1, 2]")
    for folder, flags, message in (
        (planted[0], ["--write-edits", path], "another dataset"),
        (dataset, ["--write-edits", broken], "holds no edits"),
        (dataset, ["--edits", tmp_path / "none.json"], "no edits file"),
        (dataset, ["--write-edits", path, "--episodes", 3], "would miss"),
        (dataset, ["--edits", path, "--exclusions", path], "is for edits"),
        (
            dataset,
            ["--edits", save(tmp_path / "long.json", {0: {"keep": [0, 62]}})],
            "which has 61",
        ),
    ):
        with pytest.raises(TrackwayError, match=message):
            inspect(folder, *flags)
    assert (path.read_bytes(), broken.read_text()) == (content, "[1, 2]")

"""The list of episodes, and the scan that fills it."""

import json
import shutil

import numpy as np
import pytest

import trackway
from tests.support import ROOT
from tests.support.commands import inspect
from tests.viewer import rlds
from tests.viewer.rlds import INSTRUCTIONS, MARKUP, flip_a_byte, write_arm
from trackway.viewer import catalogue, examiner


def found_in(client):
    rows = range(client.get("dataset")["episodes"])
    reviews = [client.get(f"episodes/{row}/review") for row in rows]
    return {(f["kind"], f["field"], r["id"]) for r in reviews for f in r["findings"]}


def test_the_list_has_ids_and_lengths_before_any_record_is_read(view, arm, cache):
    client = view(arm)
    listed = client.get("episodes")["episodes"]
    assert [(e["id"], e["split"], e["length"]) for e in listed] == [
        (n, "train" if n < 8 else "val", 40 - n % 4 * (n < 9)) for n in range(10)
    ]
    assert {(e["instruction"], e["findings"]) for e in listed} == {(None, None)}
    assert client.ids(finding="none") == []
    status = client.get("status")["scan"]
    assert (status["read"], status["examined"]) == (0, 0)


def test_search_finds_ids_instructions_sources_labels_and_notes(view, arm):
    client = view(arm).scan()
    client.edit(4, labels=["Slow"], note="dropped the cup")
    client.edit(6, instruction="close the lid")
    searches = {
        "DRAWER": [0, 3, 9],
        "öffne tür": [1, 4, 7],
        "lid": [6],
        '"the lid" day_1': [6],
        '"lid the"': [],
        "day_1 drawer": [],
        "slow": [4],
        "cup dropped": [4],
        "take_2": [7],
        "7": [7, 2],  # The id comes before take_7.bag.
        "%": [2, 5, 8],
        "dr_wer": [],
        "' OR 1=1 --": [],
    }
    assert {text: client.ids(search=text) for text in searches} == searches


def test_filters_choose_by_finding_label_instruction_split_and_edit(view, arm):
    client = view(arm).scan()
    client.edit(1, exclude=True, labels=["a", MARKUP])
    client.edit(8, keep=[2, 9], labels=["a"], instruction="open the drawer")
    assert client.ids(finding="non_finite") == [3] and client.ids(finding="duplicate") == [9]
    assert {3, 9} <= set(client.ids(finding="any"))
    assert sorted(client.ids(finding="any") + client.ids(finding="none")) == list(range(10))
    assert client.ids(label="a") == [1, 8] and client.ids(label=MARKUP) == [1]
    assert client.ids(instruction=MARKUP) == [2, 5] and client.ids(instruction="open") == []
    assert client.ids(instruction="open the drawer", split="val") == [8, 9]
    states = {"excluded": [1], "trimmed": [8], "edited": [1, 8]}
    assert {state: client.ids(state=state) for state in states} == states
    assert client.ids(state="kept", label="a") == [8]
    assert client.ids(state="unedited") == client.ids(state="unlabelled") == [0, *range(2, 8), 9]
    choices = client.get("choices")
    assert dict(choices["instruction"]) == dict(zip(INSTRUCTIONS, [5, 3, 2], strict=True))
    assert dict(choices["label"]) == {"a": 2, MARKUP: 1}
    assert dict(choices["finding"])["non_finite"] == 1


def test_sorting_goes_by_the_edited_values(view, arm):
    client = view(arm).scan()
    client.edit(4, keep=[0, 5], labels=["b"])
    client.edit(6, instruction="A first", labels=["a"])
    assert client.ids(descending=True) == [9, 8, 7, 6, 5, 4, 3, 2, 1, 0]
    assert client.ids(sort="steps") == [4, 3, 7, 2, 6, 1, 5, 0, 8, 9]
    assert client.ids(sort="instruction") == [2, 5, 8, 6, 0, 3, 9, 1, 4, 7]
    assert client.ids(sort="source") == [9, 4, 3, 2, 1, 0, 8, 7, 6, 5]
    assert client.ids(sort="label", descending=True)[:3] == [4, 6, 0]
    by_findings = client.get("episodes", sort="findings", descending=True)["episodes"]
    counts = [len(episode["findings"]) for episode in by_findings]
    assert counts == sorted(counts, reverse=True) and counts[0] > counts[-1]


def test_an_edit_moves_no_episode_until_the_list_is_asked_for_afresh(view, arm):
    client = view(arm)
    assert 2 in client.ids(state="kept", token="first")
    client.edit(2, exclude=True)
    assert client.get("episodes", state="kept", token="first")["episodes"][2]["edit"]["exclude"]
    assert all(2 not in client.ids(state="kept") for _ in range(10))


def test_pages_hold_every_episode_once(view, tmp_path):
    episodes = [{"action": np.zeros(1 + n % 3, np.float32)} for n in range(250)]
    client = view(rlds.write(tmp_path / "d", {"train": episodes}, per_shard=200))
    pages = [client.ids(sort="steps", page=page) for page in range(3)]
    assert [n for page in pages for n in page] == [n for m in range(3) for n in range(m, 250, 3)]
    past = client.get("episodes", sort="steps", page=7, row=4)
    assert (past["page"], past["count"], past["position"]) == (2, 250, 85)


@pytest.mark.parametrize("indexed", [True, False])
def test_findings_are_those_of_inspect(view, tmp_path, indexed):
    folder = write_arm(tmp_path / "arm", indexed)
    findings = [f for f in inspect(folder)["findings"] if f["kind"] != "constant"]
    client = view(folder).scan()
    assert found_in(client) == {(f["kind"], f["field"], n) for f in findings for n in f["episodes"]}
    (nan,) = (f for f in client.get("episodes/3")["findings"] if f["kind"] == "non_finite")
    assert (nan["field"], nan["step"]) == ("observation/state", 7)
    assert client.ids(search="drawer") == [0, 3, 6, 9]


def test_a_finding_of_every_episode_singles_none_out(view, tmp_path):
    episodes = [{"action": np.float32([n, 1, 2]), "is_last": np.zeros(3, bool)} for n in range(3)]
    client = view(rlds.write(tmp_path / "d", {"train": episodes})).scan()
    assert client.ids(finding="flags") == client.ids(finding="none") == [0, 1, 2]
    assert [f["is_universal"] for f in client.get("episodes/1")["findings"]] == [True]


def test_the_open_episode_is_examined_first_and_the_later_copy_is_still_the_duplicate(
    view, arm, cache
):
    client = view(arm)
    assert client.get("episodes/9")["findings"] is None
    client.viewer.scan.step()
    assert client.get("status")["scan"]["examined"] == 1
    assert client.get("episodes/9/review")["findings"] is not None
    assert client.scan().ids(finding="duplicate") == [9]


def test_instructions_come_through_the_index_without_examining(view, tmp_path):
    texts = [["pick", "pick", "place\0\0"], [" ", " "], ["wait"]]
    episodes = [{"language_instruction": lines} for lines in texts]
    client = view(rlds.write(tmp_path / "d", {"train": episodes}), extent="instructions").scan()
    listed = client.get("episodes")["episodes"]
    assert [e["instruction"] for e in listed] == ["pick → place", "", "wait"]
    assert client.ids(instruction="") == [1] and client.get("status")["scan"]["examined"] == 0
    assert client.get("episodes/0")["instructions"] == [[0, "pick"], [2, "place"]]


def test_a_scan_goes_on_where_it_stopped_until_the_version_or_a_shard_changes(
    view, tmp_path, cache, monkeypatch
):
    def examined():
        return view(folder).get("status")["scan"]["examined"]

    monkeypatch.setattr(examiner, "_EPISODES_AT_ONCE", 1)
    folder = write_arm(tmp_path / "arm", indexed=False)
    first = view(folder)
    assert all(first.viewer.scan.step() for _ in range(3))
    first.http.put("/api/scan", json={"extent": "none"})
    assert not first.viewer.scan.step() and examined() == 3
    second = view(folder)
    assert sum(iter(second.viewer.scan.step, False)) == 7 and examined() == 10
    with monkeypatch.context() as patch:
        patch.setattr(catalogue, "__version__", "99")
        assert examined() == 0
    assert examined() == 10
    flip_a_byte(next(folder.glob("d-val*")), 100)
    assert examined() == 0


def test_a_damaged_or_unwritable_cache_costs_only_time(view, arm, cache, monkeypatch):
    view(arm).viewer.close()
    (path,) = cache.rglob("*.sqlite")
    path.write_bytes(b"not a database" * 100)
    assert view(arm).ids() == list(range(10)) and path.read_bytes().startswith(b"SQLite")
    monkeypatch.setenv("TRACKWAY_CACHE", str(path / "below a file"))
    assert view(arm, extent="instructions").scan().ids(search="take_2") == [7]


@pytest.mark.parametrize(
    ("damage", "lost"),
    [
        (lambda shard: flip_a_byte(shard, 30), [4]),
        (
            lambda shard: shard.write_bytes(shard.read_bytes()[: shard.stat().st_size * 5 // 8]),
            [6, 7],
        ),
        (lambda shard: shard.unlink(), [4, 5, 6, 7]),
    ],
    ids=["flipped", "cut", "missing"],
)
def test_damaged_episodes_are_listed_and_can_be_excluded(view, tmp_path, edits, damage, lost):
    folder = write_arm(tmp_path / "arm")
    damage(shard := folder / "d-train.tfrecord-00001-of-00002")
    client = view(folder).scan()
    assert client.ids(finding="damaged") == lost and client.ids() == list(range(10))
    assert shard.name in client.get(f"episodes/{lost[-1]}")["error"]
    assert "error" not in client.get("episodes/8")
    client.edit(lost[-1], exclude=True)
    assert json.loads(edits.read_text())["episodes"] == {str(lost[-1]): {"exclude": True}}


@pytest.mark.parametrize("version", ["v1", "v4"])
@pytest.mark.parametrize("indexed", [True, False])
def test_our_own_episodes_keep_their_ids(view, tmp_path, edits, version, indexed):
    ignore = None if indexed else shutil.ignore_patterns("index-*")
    folder = shutil.copytree(
        ROOT / "tests/stored" / version / "corridor", tmp_path / "d", ignore=ignore
    )
    stored = [e for split in ("train", "val") for e in trackway.episodes(folder, split)]
    ids, client = [episode.id for episode in stored], view(folder)
    assert client.ids() == (sorted(ids) if indexed else [None] * len(ids))
    for row, episode in enumerate(stored):
        assert client.get(f"episodes/{row}")["id"] == episode.id
        assert client.get(f"ids/{episode.id}") == {"row": row}
        actions = episode["action"][: episode.length - episode.has_filler, 0]
        assert client.lines(row, "action")[0]["values"] == actions.tolist()
    client.edit(1, exclude=True)
    assert list(json.loads(edits.read_text())["episodes"]) == [str(ids[1])]
    assert client.scan().ids() == sorted(ids)


def test_a_finding_is_dataset_wide_in_the_viewer_as_it_is_in_inspect(view, tmp_path):
    """Four clocks in five skip, no `is_last` is set, and a sixth episode is damaged."""
    steps = np.arange(30.0)
    episodes = [
        {"action": steps + n, "time": steps + 9 * (steps > 15) * (n > 0), "is_last": steps < 0}
        for n in range(6)
    ]
    folder = rlds.write(tmp_path / "d", {"train": episodes}, per_shard=5, indexed=False)
    flip_a_byte(max(folder.glob("*.tfrecord-*")), 100)
    client = view(folder).scan()
    assert client.ids(finding="timestamp_gap") == [1, 2, 3, 4]
    assert client.ids(finding="any") == [5]

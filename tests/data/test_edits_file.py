"""The edits file: as people write it, whose it is, and how it is saved."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import convert, demo, make_dataset, write_demos
from trackway import TrackwayError
from trackway.data.storage.edits import Edit, Edits, EditsChanged, EditsFile, read_edits
from trackway.data.storage.stores import locate_folder

BY_HAND = """{"format_version": 1, "episodes": {
    "2": {"exclude": true, "note": "dropped the cup"},
    "0": {"keep": [1, 4], "instruction": "öffne <b>die</b> Lade", "labels": ["slow"]}}}"""
EXPECTED = {
    0: Edit(keep=(1, 4), instruction="öffne <b>die</b> Lade", labels=("slow",)),
    2: Edit(exclude=True, note="dropped the cup"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    episodes = [demo(5, seed) for seed in range(3)]
    return Path(make_dataset(tmp_path_factory.mktemp("edits") / "d", episodes))


@pytest.fixture
def saved(folder, tmp_path):
    file = EditsFile(tmp_path / "edits.json", folder)
    file.save(Edits(EXPECTED))
    return file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_written_by_hand_is_read_as_any_editor_saves_it(folder, tmp_path, encoding):
    (tmp_path / "e.json").write_text(BY_HAND, encoding, newline="\r\n")
    edits = read_edits(tmp_path / "e.json", folder)
    assert edits.episodes == EXPECTED and edits[1] == Edit()
    assert edits.summary() == "1 excluded, 1 trimmed, 1 reworded, 1 labelled"


def test_a_file_that_a_script_wrote_from_a_table_is_read(folder, tmp_path):
    row = {"exclude": None, "keep": [1.0, "4"], "labels": "slow, left", "note": None}
    content = {"format_version": 1.0, "episodes": {"0": row, "1": {"labels": ["slow "]}}}
    (tmp_path / "e.json").write_text(json.dumps(content))
    edits = read_edits(tmp_path / "e.json", folder)
    assert edits[0] == Edit(keep=(1, 4), labels=("slow", "left"))
    assert edits[1].labels == ("slow",)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"episodes": {"1": {"exclued": true}}}', "episodes.1.exclued.*Did you mean 'exclude'"),
        ('{"episodes": {"1": {"keep": [3, 3]}}}', "episodes.1.*holds no step"),
        ('{"episodes": {"1": {"keep": [-2, 3]}}}', "episodes.1.keep"),
        ('{"episodes": {"1": {"keep": [0.5, 3]}}}', "episodes.1.keep"),
        ('{"episodes": {"1": {"keep": [1, 2, 3]}}}', "episodes.1.keep"),
        ('{"episodes": {"1": {"exclude": "maybe"}}}', "episodes.1.exclude"),
        (r'{"episodes": {"1": {"instruction": "\ud83d"}}}', "episodes.1.*half of a character"),
        ('{"episodes": {"demo_1": {}}}', "episodes.demo_1"),
        ('{"episodes": {"3": {}}}', "episode 3, which .* does not have"),
        ('{"episodes": {"1": {"note": "a"}, "1": {"note": "b"}}}', '"1" is given twice'),
        ('{"episodes": {"1": {"note": "a"}, "01": {"note": "b"}}}', "in two ways"),
        ('{"episodes": {"1": {},}}', "cannot be read as JSON.*column"),
        ('{"format_version": 2}', "Upgrade Trackway"),
        ("[1, 2]", "as the dataset's `exclude`"),
    ],
)
def test_a_mistake_in_the_file_is_named_with_the_file(folder, tmp_path, text, words):
    (tmp_path / "e.json").write_text(text)
    with pytest.raises(TrackwayError, match=words) as raised:
        read_edits(tmp_path / "e.json", folder)
    assert "e.json" in str(raised.value)


def test_saved_edits_name_their_dataset_and_hold_only_what_was_changed(saved, folder):
    content = json.loads(saved.path.read_bytes())
    assert content.pop("dataset")["name"] == "d" and content == json.loads(BY_HAND)
    saved.save(saved.edits.updated({0: Edit(), 2: Edit(exclude=False)}))
    assert json.loads(saved.path.read_bytes())["episodes"] == {"2": {"exclude": False}}


def test_edits_follow_a_moved_and_appended_dataset_and_no_other(saved, folder, tmp_path, bucket):
    moved = shutil.copytree(folder, tmp_path / "moved")
    episodes = [demo(5, seed) for seed in range(3)]
    bucket.upload(moved, "s3://lab/d")
    assert read_edits(saved.path, locate_folder("s3://lab/d")).episodes == EXPECTED
    assert read_edits(saved.path, moved).episodes == EXPECTED

    # As many episodes, as long, and under the same name.
    write_demos(tmp_path / "raw/a.hdf5", episodes[::-1])
    convert(tmp_path / "raw", other := tmp_path / "d")
    with pytest.raises(TrackwayError, match="edits of another dataset, 'd'"):
        read_edits(saved.path, other)

    EditsFile(tmp_path / "other.json", other).save(Edits(EXPECTED))
    write_demos(tmp_path / "raw/b.hdf5", [demo(4, 9)])
    assert len(convert(tmp_path / "raw", other)["episodes"]) == 4
    assert read_edits(tmp_path / "other.json", other).episodes == EXPECTED


@pytest.mark.parametrize("existed", [True, False])
def test_saving_never_overwrites_a_change_that_it_has_not_read(saved, folder, existed):
    if not existed:
        saved.path.unlink()
        saved.reload()
    saved.path.write_text(theirs := '{"episodes": {"1": {"note": "theirs"}}}')
    with pytest.raises(EditsChanged):
        saved.save(Edits({0: Edit(note="ours")}))
    assert saved.path.read_text() == theirs and list(saved.path.parent.iterdir()) == [saved.path]
    saved.reload()
    saved.save(saved.edits.updated({0: Edit(note="ours")}))
    assert [edit.note for edit in read_edits(saved.path, folder).episodes.values()] == [
        "ours",
        "theirs",
    ]


def test_a_relative_name_is_found_here_or_beside_the_shards(folder, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(folder, tmp_path / "d")
    with pytest.raises(TrackwayError, match="no edits file"):
        read_edits("edits.json", folder)
    (folder / "edits.json").write_text(BY_HAND, "utf-8")
    assert read_edits("edits.json", folder).episodes == EXPECTED
    assert read_edits("", folder) == Edits() and not caplog.text
    assert read_edits(None, folder) == Edits() and "edits.json is not applied" in caplog.text
    Path("edits.json").write_text("{}")
    with pytest.raises(TrackwayError, match="which differ"):
        read_edits("edits.json", folder)

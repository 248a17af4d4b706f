"""The manifest's list of episodes is read only when asked for."""

import io
import json
import shutil
from pathlib import Path

import pytest

import trackway
from tests.support import ROOT, demo, make_dataset
from trackway import TrackwayError
from trackway.data.storage.manifest import Manifest, id_ranges, train_lengths
from trackway.data.storage.schema import read_manifest
from trackway.inspection.overview import Overview

SUMMARIES = ("id_ranges", "train_lengths")
RELEASED = sorted(path.parent for path in ROOT.glob("tests/stored/v*/*/manifest.json"))


class Remote:
    """A folder and its manifest, which gives at most `most` bytes at a time and counts them."""

    def __init__(self, content, most=1 << 30):
        self.content, self.most, self.served = content, most, 0

    def __truediv__(self, name):
        return self

    def is_file(self):
        return True

    def read_bytes(self):
        self.served += len(self.content)
        return self.content

    def open(self, mode):
        def read(size=-1):
            self.served += len(block := io.BytesIO.read(file, min(size, self.most)))
            return block

        file = io.BytesIO(self.content)
        file.read = read
        return file


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manifest") / "d"
    return Path(make_dataset(folder, [demo(length) for length in (3, 5, 3, 4)]))


@pytest.fixture
def folder(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "d")


def as_released(folder):
    return {k: v for k, v in read_manifest(folder).items() if k not in SUMMARIES}


@pytest.mark.parametrize("feed", ["indexed", "stream"])
@pytest.mark.parametrize("read", [read_manifest, as_released])
def test_loading_never_parses_the_lists(folder, feed, read, caplog):
    text = json.dumps(read(folder)).replace('"sources": {', '"sources": { not JSON')
    (folder / "manifest.json").write_text(text)

    def size(dataset=(), **config):
        datasets = {"d": {"path": folder, **dict(dataset)}}
        return trackway.load({"datasets": datasets, "feed": feed, **config}).sizes["d"]

    assert size() == 15
    assert size(sequences=True, n_action=4) == 3
    if feed == "indexed":
        assert size({"exclude": [3, 4]}) == 11 and "has no episode 4" in caplog.text
    overview = Overview.of(folder)
    assert overview.manifest["counts"]["rejected"] == 0
    with pytest.raises(TrackwayError, match=r"manifest\.json is not valid JSON"):
        overview.manifest["episodes"]


@pytest.mark.parametrize("released", RELEASED, ids=lambda path: "/".join(path.parts[-2:]))
def test_stream_counts_a_released_dataset_as_the_index_does(released, tmp_path):
    config = {"datasets": {"d": {"path": shutil.copytree(released, tmp_path / "d")}}}
    assert trackway.load(config | {"feed": "stream"}).sizes == trackway.load(config).sizes


@pytest.mark.parametrize("read", [read_manifest, as_released])
def test_the_bytes_read_do_not_grow_with_the_lists(converted, read):
    content = dict(read(converted))
    content["sources"] = {f"{number}.hdf5": {} for number in range(5000)}
    content["episodes"] *= 1000
    manifest = Manifest(remote := Remote(json.dumps(content).encode()))
    assert manifest["delta_fields"] == content["delta_fields"]
    assert manifest.unknown_ids([3, 4], 4) == {4}
    assert remote.served <= 2 * 8192


def test_lengths_are_counted_across_blocks_without_parsing(converted):
    text = json.dumps(as_released(converted), indent=1) + "not JSON"
    manifest = Manifest(Remote(text.encode(), most=7))
    assert manifest.train_lengths() == read_manifest(converted)["train_lengths"]


@pytest.mark.parametrize("released", RELEASED, ids=lambda path: "/".join(path.parts[-2:]))
@pytest.mark.parametrize(
    ("style", "encoding"),
    [
        ({"indent": 1}, "utf-8"),
        ({"sort_keys": True}, "utf-8"),
        ({"separators": (",", ":"), "ensure_ascii": False}, "utf-8-sig"),
        ({"indent": "\t"}, "utf-16"),
    ],
)
def test_a_manifest_saved_again_in_any_style_gives_the_same(released, style, encoding):
    content = {"größe": 1} if "clips" in str(released) else {}
    content |= {"note": 'ü "episodes": [', "number": 12345.5, **read_manifest(released)}
    remote = Remote(json.dumps(content, **style).encode(encoding), most=7)
    assert {key: Manifest(remote)[key] for key in content} == content == Manifest(remote)
    assert "absent" not in Manifest(remote)
    assert Manifest(remote).unknown_ids([-1, 0, 99], 1) == {-1, 99}
    assert Manifest(remote).train_lengths() == train_lengths(content["episodes"])


@pytest.mark.parametrize("sort_keys", [False, True])
def test_a_newer_version_is_refused_wherever_its_key_is(converted, sort_keys):
    content = json.dumps(read_manifest(converted) | {"format_version": 99}, sort_keys=sort_keys)
    with pytest.raises(TrackwayError, match="format version 99"):
        Manifest(Remote(content.encode(), most=1))


@pytest.mark.parametrize("text", [None, "[1]", '{"delta_fields": ["x"]}', '{"format_version": ""}'])
def test_another_tools_dataset_has_an_empty_manifest(tmp_path, text):
    if text:
        (tmp_path / "manifest.json").write_text(text)
    manifest = Manifest(tmp_path)
    assert manifest.get("delta_fields") is None and not manifest
    assert manifest.unknown_ids([0, 2, 3], 3) == {3}


def test_entries_of_two_versions_of_the_file_are_never_mixed(folder):
    manifest, content = Manifest(folder), read_manifest(folder)
    content["counts"]["written"] += 1
    (folder / "manifest.json").write_text(json.dumps(content))
    with pytest.raises(TrackwayError, match="changed while it was being read"):
        manifest["episodes"]


def test_the_summaries_count_lengths_and_leave_out_rejected_ids(converted):
    assert [[row[0], row[-1]] for row in Manifest(converted)["train_lengths"]] == [
        [3, 2],
        [4, 1],
        [5, 1],
    ]
    content = {"format_version": 1, "id_ranges": id_ranges([1, 2, 5])}
    assert content["id_ranges"] == [[1, 3], [5, 6]]
    assert Manifest(Remote(json.dumps(content).encode())).unknown_ids(range(7), 3) == {0, 3, 4, 6}

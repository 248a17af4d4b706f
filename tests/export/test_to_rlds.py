"""An RLDS export, as stock TFDS and the loader read it, and what converting it gives back."""

import json
import shutil

import numpy as np
import pytest

import trackway
from tests.export.exporting import (
    EDITS,
    assert_identical,
    export,
    stored_steps,
    three_parts,
    write_edits,
)
from tests.support import ROOT, assert_same, convert, demo, make_dataset, read_episodes
from tests.support.foreign import envlogger_rlds, sequences_rlds
from tests.viewer import rlds
from trackway import TrackwayError
from trackway.trees import flatten


@pytest.fixture(scope="module")
def edited(arm, tmp_path_factory):
    out = tmp_path_factory.mktemp("edited") / "out"
    export(arm, out, "rlds", EDITS, shard_bytes=three_parts(arm))
    return out


@pytest.fixture(scope="module")
def episodes(edited):
    return read_episodes(edited, decode_images=False)


def test_a_trimmed_end_is_a_truncation_with_a_real_action(episodes):
    assert [episode["episode_id"] for episode in episodes] == [0, 2, 3, 4]
    first, _, third, _ = episodes
    assert first["observation/state"].tolist() == [[0, t + 1e-12] for t in (2, 3, 4)]
    assert first["action"].tolist() == [[0, -3], [0, -4], [0, -5]]
    assert first["is_first"].tolist() == [True, False, False]
    assert first["is_last"].tolist() == [False, False, True]
    for episode in (first, third):
        assert not episode["is_terminal"].any() and not episode["has_filler"]
        assert (episode["discount"] == 1).all()


def test_a_trimmed_start_keeps_the_ending_as_it_was(episodes):
    second = episodes[1]
    assert second["action"].tolist() == [[2, -7], [2, -8], [0, 0]] and second["has_filler"]
    assert second["is_first"].tolist() == [True, False, False]
    assert second["is_terminal"].tolist() == [False, False, True]
    assert second["discount"].tolist() == [1, 0, 0]


def test_chunks_and_deltas_reach_no_trimmed_step(episodes):
    first = episodes[0]
    assert first["action_chunk"][..., 1].tolist() == [[-3, -4, -5], [-4, -5, -5], [-5, -5, -5]]
    assert first["action_chunk_mask"].sum(axis=1).tolist() == [3, 2, 1]
    np.testing.assert_allclose(first["delta"][:, 0], [[0, 2], [0, 1], [0, 0]])
    assert first["delta_mask"].ravel().tolist() == [True, False, False]


def test_instructions_labels_notes_and_jpegs_are_written(arm, episodes):
    first, second = episodes[:2]
    assert [text.decode() for text in first["language_instruction"]] == ["öffne <b>"] * 3
    assert second["language_instruction"].tolist() == [b"lift 0"] * 3
    assert (json.loads(first["labels"]), first["note"]) == (["slow", "good"], b"by\nhand")
    assert (second["source_file"], second["source_episode"]) == (b"frames.npy", b"2")
    original = read_episodes(arm, decode_images=False)[0]["observation/front"]
    assert first["observation/front"].tolist() == original[2:5].tolist()


def test_the_manifest_and_the_statistics_describe_what_is_kept(edited):
    manifest = json.loads((edited / "manifest.json").read_text())
    assert manifest["fps"] == 10 and manifest["names"]["action"] == ["lift", "turn"]
    assert manifest["splits"]["train"] == {"episodes": 3, "steps": 15}
    assert manifest["id_ranges"] == [[0, 1], [2, 5]]
    action = json.loads((edited / "statistics.json").read_text())["fields"]["action"]
    assert action["count"] == 14 and action["mean"][0] == pytest.approx((2 * 2 + 9 * 3) / 14)


@pytest.mark.long
def test_the_export_loads_as_the_dataset_does_with_its_edits(arm, edited, tmp_path):
    def samples(**dataset):
        config = {
            "datasets": {"d": dataset | {"state": {"state": "state"}}},
            "state": {"state": {}},
        }
        data = trackway.load(config | {"n_obs": 2, "n_action": 3, "batch_size": 14})
        batch = flatten(data.batch(0))
        order = np.lexsort((batch.pop("step_id"), batch["episode_id"]))
        return {key: values[order] for key, values in batch.items()}

    edits = write_edits(tmp_path / "edits.json", EDITS)
    assert_same(samples(path=edited), samples(path=arm, edits=edits), 1e-5)


def test_converting_an_export_gives_back_every_step(arm, tmp_path):
    assert not export(arm, tmp_path / "out", "rlds").left_out
    manifest = convert(tmp_path / "out", tmp_path / "back", chunk=3, scales=[2])
    for split in ("train", "val"):
        for folder in (tmp_path / "out", tmp_path / "back"):
            assert_identical(stored_steps(folder, split), stored_steps(arm, split))
    original = json.loads((arm / "manifest.json").read_text())
    assert (manifest["fps"], manifest["names"]) == (10, original["names"])


@pytest.mark.long
def test_another_tools_fields_keep_their_names_types_and_encodings(foreign, tmp_path):
    folder, splits = foreign
    edits = {0: {"keep": [1, 4], "instruction": "new"}, 1: {"exclude": True}}
    export(folder, tmp_path / "out", "rlds", edits, fps=7)
    trimmed, *others = read_episodes(tmp_path / "out")
    assert [episode["episode_id"] for episode in (trimmed, *others)] == [0, 2, 3, 4]
    assert trimmed["observation/natural_language_instruction"].tolist() == [b"new"] * 3
    assert trimmed["action/grip"].tolist() == splits["train"][0]["action"]["grip"][1:4].tolist()
    assert not trimmed["is_terminal"].any() and not trimmed["has_filler"]
    for stored, original in zip(others, [*splits["train"][2:], *splits["val"]], strict=True):
        columns = flatten(original)
        del columns["observation/front"], columns["observation/natural_language_instruction"]
        assert stored["robot"].decode() == columns.pop("episode_metadata/robot")
        for key, values in columns.items():
            actual = stored[key.removeprefix("episode_metadata/")]
            np.testing.assert_array_equal(actual, values, key, strict=True)
    assert others[-1]["source_episode"] == b"val/0" and others[-1]["has_filler"]
    data = trackway.load({"datasets": {"d": {"path": tmp_path / "out"}}, "batch_size": 4})
    assert data.sizes == {"d": 3 + 8 + 4} and set(data.batch(0)["episode_id"]) <= {0, 2, 3}

    convert(tmp_path / "out", tmp_path / "back")
    convert(folder, tmp_path / "direct")
    assert_identical(*(stored_steps(tmp_path / name, "val") for name in ("back", "direct")))


@pytest.mark.long
def test_unusual_datasets_are_exported_and_what_has_no_place_is_named(tmp_path):
    exported = export(sequences_rlds(tmp_path), tmp_path / "odd", "rlds")
    lost = [f"observation/{name}" for name in ("clip", "contacts", "exact", "maybe")]
    assert [text.split()[0] for text in exported.left_out] == lost
    [episode] = read_episodes(tmp_path / "odd")
    assert episode["observation/joints"].tolist() == [[t, 1, 2] for t in range(4)]
    assert episode["photo"].shape == (8, 8, 3) and episode["is_last"].tolist() == [0, 0, 0, 1]

    logged = envlogger_rlds(tmp_path / "log", ["terminal", "cut"])
    export(logged, tmp_path / "out", "rlds", {1: {"instruction": "go"}})
    episodes = read_episodes(tmp_path / "out")
    assert [e["language_instruction"].tolist() for e in episodes] == [[b""] * 3, [b"go"] * 3]
    assert all(episode["has_filler"] and episode["is_last"][-1] for episode in episodes)
    assert trackway.episodes(tmp_path / "out")[1].metadata["operator"] == "ada"
    assert trackway.load({"datasets": {"d": {"path": tmp_path / "out"}}}).sizes == {"d": 4}


@pytest.mark.long
def test_an_export_is_exported_again_with_its_earlier_labels_beside_the_new(edited, tmp_path):
    edits = {2: {"labels": ["best"]}, 4: {"labels": ["best"], "keep": [0, 2]}}
    edits[3] = {"note": "of an episode that is not chosen"}
    export(edited, tmp_path / "out", "rlds", edits, labels=["best"])
    second, last = read_episodes(tmp_path / "out")
    assert "source_note" not in second
    assert (second["labels"], second["source_labels"]) == (b'["best"]', b'["good"]')
    assert last["action_chunk"][..., 1].tolist() == [[-1, -2, -2], [-2, -2, -2]]
    with pytest.raises(TrackwayError, match="edits episode 1, which"):
        export(edited, tmp_path / "other", "rlds", EDITS)


@pytest.mark.long
def test_excluding_a_field_takes_along_what_is_derived_from_it(tmp_path):
    dataset = make_dataset(tmp_path / "d", [demo(4, goal=np.ones((4, 2)))], chunk=2, scales=[1])
    exported = export(dataset, tmp_path / "out", "rlds", exclude=["state"])
    assert [text.split()[0] for text in exported.left_out] == [
        *("observation/state", "delta", "delta_mask")
    ]
    [steps] = stored_steps(tmp_path / "out", "train")
    assert "action_chunk" in steps and "delta" not in steps and "observation/state" not in steps


@pytest.mark.long
@pytest.mark.parametrize("format", ["rlds", "lerobot"])
def test_datasets_of_every_earlier_version_are_exported(tmp_path, format):
    folders = [p.parent for p in sorted((ROOT / "tests/stored").glob("v*/*/dataset_info.json"))]
    assert len(folders) >= 4
    for number, folder in enumerate(folders):
        copy = shutil.copytree(folder, tmp_path / f"{number}")
        export(copy, tmp_path / f"out{number}", format, fps=10)
        convert(tmp_path / f"out{number}", tmp_path / f"back{number}")
        steps = (stored_steps(path, "train") for path in (tmp_path / f"back{number}", copy))
        assert_identical(*steps, ("action_chunk", "action_chunk_mask", "delta", "delta_mask"))


def test_an_excluded_part_of_an_action_leaves_the_manifest_of_a_second_export(tmp_path):
    episode = {"action/arm": np.ones((3, 2)), "action/hand": np.ones(3)}
    export(rlds.write(tmp_path / "d", {"train": [episode]}), tmp_path / "first", "rlds")
    export(tmp_path / "first", tmp_path / "second", "rlds", exclude="hand")
    manifest = json.loads((tmp_path / "second/manifest.json").read_text())
    assert manifest["action_fields"] == {"action/arm": 2}

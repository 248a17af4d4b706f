"""`tfds build` and `trackway convert` give the same dataset."""

import json

import numpy as np
import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.scripts.cli import main as tfds_cli

import trackway
from pipelines.sources.formats import shipped_formats
from tests.support import ROOT, assert_same, convert, demo, read_episodes, run, write_demos
from tests.support.samples import SAMPLES, SETTINGS
from trackway import TrackwayError


def build(folder, raw, data_dir, **config):
    """What `tfds build datasets/<folder>` does, without a new process."""
    with tfds.core.utils.add_sys_path(ROOT / "datasets"):
        cls = tfds.core.community.builder_cls_from_module(f"{folder}.{folder}_dataset_builder")
    builder = cls(data_dir=data_dir, config=cls.builder_config_cls(workers=1, **config))
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(manual_dir=raw))
    return builder


@pytest.mark.parametrize("name", shipped_formats())
def test_each_format_is_detected_and_builds_through_tfds(tmp_path, name):
    (tmp_path / "raw").mkdir()
    SAMPLES[name](tmp_path / "raw")
    settings = {"chunk": 2, "scales": [1], **SETTINGS.get(name, {})}
    assert convert(tmp_path / "raw", tmp_path / "out", **settings)["format"] == name
    builder = build(name, tmp_path / "raw", tmp_path / "tfds", **settings)
    episodes = read_episodes(tmp_path / "out")
    assert builder.info.splits.total_num_examples == len(episodes) > 0
    assert_same(read_episodes(builder.data_dir), episodes)


@pytest.mark.long
def test_the_two_commands_agree(tmp_path):
    (tmp_path / "raw").mkdir()
    SAMPLES["d4rl_hdf5"](tmp_path / "raw")
    result = run(
        "trackway", "convert", tmp_path / "raw", tmp_path / "out", "--chunk", 3, "--scales", "1,2"
    )
    assert "Converting: 100%" in result.stderr and "3 episodes" in result.stdout
    run(
        *("tfds", "build", "datasets/d4rl_hdf5", "--manual_dir", tmp_path / "raw"),
        *("--data_dir", tmp_path / "tfds", "--config", json.dumps({"chunk": 3, "scales": [1, 2]})),
        *("--beam_pipeline_options", "runner=FnApiRunner"),
    )
    [built] = (tmp_path / "tfds/d4rl_hdf5").glob("*/1.0.0")
    assert_same(read_episodes(built), read_episodes(tmp_path / "out"))
    for name in ("statistics.json", "manifest.json"):
        assert (built / name).read_text() == (tmp_path / "out" / name).read_text()
    batches = [
        trackway.load({"datasets": {"d": {"path": p}}}).batch(0) for p in (built, tmp_path / "out")
    ]
    assert_same(*batches)


def test_tfds_never_reuses_data_built_from_other_settings_or_files(tmp_path):
    raw = write_demos(tmp_path / "raw/a.h5", [demo(5)]).parent
    arguments = ("robomimic_hdf5", raw, tmp_path / "tfds")
    assert build(*arguments, chunk=2).data_dir != build(*arguments, chunk=3).data_dir
    for _ in range(2):
        assert build(*arguments, name="mine", chunk=2).info.features["steps"][
            "action_chunk"
        ].shape == (2, 2)
    with pytest.raises(TrackwayError, match="chunk=2, and this asks for chunk=3"):
        build(*arguments, name="mine", chunk=3)
    write_demos(raw / "b.h5", [demo(5)])
    with pytest.raises(TrackwayError, match="other files"):
        build(*arguments, name="mine", chunk=2)


def tfds_build(raw, data_dir, *flags):
    """The command itself, in this process. Returns the dataset's folder."""
    words = ROOT / "datasets/robomimic_hdf5", "--manual_dir", raw, "--data_dir", data_dir, *flags
    tfds_cli._parse_flags(["tfds", "build", *map(str, words)]).execute()
    return next(data_dir.glob("robomimic_hdf5/*/1.0.0"))


def shard_lengths(folder):
    splits = tfds.builder_from_directory(folder).info.splits
    return {name: split.shard_lengths for name, split in splits.items()}


def test_the_manual_dir_may_be_a_bucket(bucket, tmp_path):
    raw = write_demos(tmp_path / "raw/a.h5", [demo(5, seed) for seed in range(3)]).parent
    convert(raw, tmp_path / "local")
    url = bucket.upload(raw)
    for _ in range(2):
        built = tfds_build(url, tmp_path / "tfds")
    assert_same(read_episodes(built), read_episodes(tmp_path / "local"))
    bucket.put(f"{url}/b.h5", (raw / "a.h5").read_bytes())
    with pytest.raises(TrackwayError, match="other files"):
        tfds_build(url, tmp_path / "tfds")


def test_a_data_dir_on_s3_is_refused_with_the_other_way(bucket, tmp_path):
    with pytest.raises(TrackwayError, match=r"trackway convert RAW s3://lab/tfds/robomimic_hdf5/1"):
        tfds_build(tmp_path, "s3://lab/tfds")


def test_num_shards_is_the_number_in_each_split(tmp_path, caplog):
    lengths = [400, 5, 5, 5, 5, 5, 5, 5, 5, 5]
    raw = write_demos(
        tmp_path / "raw/a.h5", [demo(n, seed) for seed, n in enumerate(lengths)]
    ).parent
    convert(raw, tmp_path / "whole", val_fraction=0.2)
    config = "--config", '{"val_fraction": 0.2}'
    built = tfds_build(raw, tmp_path / "tfds", *config, "--num_shards", 5)
    train, val = (shard_lengths(built)[split] for split in ("train", "val"))
    assert len(train) == 5 and min(train) > 0 and set(val) == {1} and "val has only" in caplog.text
    assert_same(read_episodes(built), read_episodes(tmp_path / "whole"))


def test_no_shard_passes_the_largest_size_however_wrong_the_plan(tmp_path):
    """The plan goes by the first five episodes, whose frames are blank."""
    noise = np.random.default_rng(0).integers(0, 256, (30, 96, 96, 3), np.uint8)
    episodes = [demo(30, seed, camera=noise * np.uint8(seed > 4)) for seed in range(16)]
    raw = write_demos(tmp_path / "raw/a.h5", episodes).parent
    convert(raw, tmp_path / "whole")
    built = tfds_build(raw, tmp_path / "tfds", "--max_shard_size_mb", 1)
    sizes = [path.stat().st_size for path in built.glob("*.tfrecord-*")]
    assert max(sizes) <= 1 << 20 < sum(sizes) / 3 and len(sizes) <= 5
    assert_same(read_episodes(built), read_episodes(tmp_path / "whole"))
    assert trackway.load({"datasets": {"d": {"path": built}}}).sizes == {"d": 480}


def test_a_trial_build_has_the_first_episodes_and_never_passes_for_the_whole(tmp_path):
    raw = write_demos(tmp_path / "raw/a.h5", [demo(5, seed) for seed in range(20)]).parent
    whole = convert(raw, tmp_path / "whole", val_fraction=0.3)["episodes"]
    arguments = raw, tmp_path / "tfds", "--config", '{"val_fraction": 0.3}'
    for _ in range(2):
        built = tfds_build(*arguments, "--max_examples_per_split", 2)
    for split in ("train", "val"):
        first = [episode["episode_id"] for episode in whole if episode["split"] == split][:2]
        assert [episode["episode_id"] for episode in read_episodes(built, split)] == first
    with pytest.raises(TrackwayError, match="built with --max_examples_per_split 2"):
        tfds_build(*arguments)
    assert len(read_episodes(tfds_build(*arguments, "--overwrite"))) == 20


def test_overwrite_keeps_the_old_dataset_until_the_new_one_is_whole(tmp_path):
    raw = write_demos(tmp_path / "raw/a.h5", [demo(5, seed) for seed in range(3)]).parent
    bad = write_demos(tmp_path / "bad/a.h5", [demo(5), demo(5, scale=np.nan)]).parent
    built = tfds_build(raw, out := tmp_path / "tfds")
    before = {path: path.read_bytes() for path in built.iterdir()}
    for source, flags, message in (
        (tmp_path / "misspelt", (), "does not exist"),
        (bad, (), "not finite"),
        (raw, ("--num_shards", 4), "--num_shards is 4"),
        (raw, ("--max_examples_per_split", 0), "max_examples_per_split is 0"),
        (raw, ("--file_format", "array_record"), "(?i)file.format"),
        (raw, ("--beam_pipeline_options", "runner=Nobody"), "cannot start the runner"),
    ):
        with pytest.raises(ValueError, match=message):
            tfds_build(source, out, "--overwrite", *flags)
        assert before == {path: path.read_bytes() for path in built.iterdir()}
    with pytest.raises(RuntimeError, match="already exists"):
        tfds_build(raw, out, "--overwrite", "--fail_if_exists")

    wider = write_demos(tmp_path / "wider/a.h5", [demo(4, state=6)]).parent
    [episode] = read_episodes(tfds_build(wider, out, "--overwrite"))
    assert episode["observation/state"].shape == (4, 6)
    assert [path.name for path in built.parent.iterdir()] == ["1.0.0"]

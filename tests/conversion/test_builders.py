"""`tfds build` and `trackway convert` give the same dataset."""

import json

import pytest
import tensorflow_datasets as tfds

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

"""Octo's and openpi's batches, and padded resizing, against values worked out by hand."""

import itertools
import json
import runpy
import shutil

import numpy as np
import pytest

import pipelines
import trackway
from tests.support import ROOT, assert_same, demo, make_dataset, smooth_frames, solid
from tests.support.bucket import SHARDS
from tests.support.commands import page_content, trackway_prints
from tests.support.foreign import write_rlds
from tests.support.training import train
from trackway import TrackwayError
from trackway.data.fields.cameras import picture_box
from trackway.data.images import frames
from trackway.data.sampling.openpi import camera_slots
from trackway.files import fingerprint
from trackway.trees import flatten, map_leaves

IDS = {"dataset_id", "episode_id", "step_id"}
TEXT = "öffne the drawer"
STEPS = np.arange(8, dtype=np.float32)[:, None]
# At step t the state is (100 + t, -t), the action (t, 10 t), and `top` all of the level 10 + t.
OBSERVED = {
    "state": np.hstack([100 + STEPS, -STEPS]),
    "top": solid((10, 10, 10), 8, (12, 24)) + np.uint8(STEPS)[..., None, None],
    "hand": smooth_frames(8, (24, 12)),
    "range": np.full((8, 12, 24, 1), 1500, np.uint16),
    "usable": STEPS != 5,
}
OCTO = {"layout": "octo", "n_obs": 2, "n_action": 4}
OPENPI = {"layout": "openpi", "n_action": 3}
CAMERAS = {"images": {"primary": [8, 8], "wrist": [4, 4]}}
DROPOUT = OCTO | CAMERAS | {"goal": {}, "keep_image_prob": 0.25}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """`cart` has no text, no wrist camera, a narrower action, and a filler after its 3 actions."""
    root, png = tmp_path_factory.mktemp("layouts"), {"*": {"encoding": "png"}}
    arm = {"obs": OBSERVED, "actions": STEPS * np.float32([1, 10])}
    cart = demo(3, state=1, action=1, final=True, top=solid((9, 9, 9), 3))
    shared = {"val_split": "train", "state": {"state": "state"}}
    return {
        "arm": shared
        | {
            "path": make_dataset(root / "arm", [arm], images=png),
            "images": {"primary": "top", "wrist": "hand", "depth_primary": "range"},
            "language": {"constant": TEXT},
        },
        "cart": shared
        | {
            "path": make_dataset(root / "cart", [cart], images=png),
            "images": {"primary": "top", "wrist": None},
        },
    }


@pytest.fixture
def load(datasets):
    def load(config, names=("arm",), **of_arm):
        members = {name: datasets[name] | (of_arm if name == "arm" else {}) for name in names}
        return trackway.load({"datasets": members, "normalize": "none", "batch_size": 8} | config)

    return load


def row_of(batch, row=0):
    return map_leaves(lambda leaf: leaf[row], batch)


def forms(batch):
    return {key: (leaf.dtype.name, *leaf.shape) for key, leaf in flatten(batch).items()}


def raw(step):
    return {name: values[step] for name, values in OBSERVED.items()}


def as_tf_data_gives(batch):
    def encoded(leaf):
        is_text = leaf.dtype == object and isinstance(leaf[0], str)
        return np.array([text.encode() for text in leaf], object) if is_text else leaf

    return map_leaves(encoded, batch)


def test_octo_has_its_keys_shapes_and_types(load):
    images = {"images": {"primary": [8, 6], "depth_primary": [4, 5]}}
    batch = load(OCTO | images | {"goal": {}, "extra": ["reward"]}).batch(0)
    entries = {
        "image_primary": ("uint8", 8, 6, 3),
        "depth_primary": ("float32", 4, 5, 1),
        "proprio": ("float32", 2),
        "timestep": ("int32",),
    }
    expected = {
        "observation/timestep_pad_mask": ("bool", 8, 2),
        "observation/task_completed": ("bool", 8, 2, 4),
        "task/language_instruction": ("object", 8),
        "task/pad_mask_dict/language_instruction": ("bool", 8),
        "action": ("float32", 8, 2, 4, 2),
        "action_pad_mask": ("bool", 8, 2, 4, 2),
        "dataset_name": ("object", 8),
        "extra/reward": ("float32", 8),
    }
    for key, (dtype, *shape) in entries.items():
        for part, leading in (("observation", (8, 2)), ("task", (8,))):
            expected[f"{part}/{key}"] = (dtype, *leading, *shape)
            expected[f"{part}/pad_mask_dict/{key}"] = ("bool", *leading)
    assert forms(batch) == expected | dict.fromkeys(IDS, ("int64", 8))
    assert batch["task"]["language_instruction"][0] == TEXT.encode()
    assert batch["dataset_name"][0] == b"arm"


@pytest.mark.parametrize(
    ("step", "timestep", "is_real", "actions", "mask"),
    [
        (0, [0, 0], [0, 1], [[0, 1, 2, 3], [0, 1, 2, 3]], [[1, 1, 1, 1], [1, 1, 1, 1]]),
        (5, [4, 5], [1, 1], [[4, 5, 6, 7], [5, 6, 7, 7]], [[1, 1, 1, 1], [1, 1, 1, 0]]),
        (7, [6, 7], [1, 1], [[6, 7, 7, 7], [7, 7, 7, 7]], [[1, 1, 0, 0], [1, 0, 0, 0]]),
    ],
)
def test_octo_has_a_chunk_for_each_step_of_the_window(load, step, timestep, is_real, actions, mask):
    row = row_of(load(OCTO | CAMERAS).sample("arm", 0, step))
    seen = row["observation"]
    assert (seen["timestep"].tolist(), seen["timestep_pad_mask"].tolist()) == (timestep, is_real)
    assert (seen["proprio"][:, 0] - 100).tolist() == timestep
    assert (seen["image_primary"][:, 0, 0, 0] - 10).tolist() == timestep
    assert row["action"][..., 0].tolist() == actions
    assert row["action_pad_mask"][..., 1].tolist() == (~seen["task_completed"]).tolist() == mask
    assert row["task"].keys() == {"language_instruction", "pad_mask_dict"}


def test_octos_relative_actions_are_seen_from_their_own_window_step(load):
    data = load(OCTO | {"action": {"action": {"relative_to": "state"}}})
    assert data.sample("arm", 0, 3)["action"][0, ..., 1].tolist() == [
        [22, 32, 42, 52],
        [33, 43, 53, 63],
    ]


def test_octo_counts_timesteps_after_dropped_steps_and_honours_an_action_mask(load):
    data = load(OCTO | {"state": []}, drop_first=1, action_mask="usable")
    row = row_of(batch := data.sample("arm", 0, 4))
    assert row["observation"]["timestep"].tolist() == [2, 3]
    assert row["action_pad_mask"][..., 0].tolist() == [[1, 1, 0, 1], [1, 0, 1, 1]]
    assert not row["observation"]["task_completed"].any()
    assert "proprio" not in {*row["observation"], *row["observation"]["pad_mask_dict"]}
    assert data.trace(batch, 0)["frame"] == 4


def test_octo_masks_what_a_dataset_lacks_its_filler_and_rows_that_fill_up(load):
    data = load(OCTO | CAMERAS | {"goal": {"source": "final"}}, ["arm", "cart"])
    row = row_of(data.sample("cart", 0, 2))
    seen, task = row["observation"], row["task"]
    assert not seen["image_wrist"].any() and not task["image_wrist"].any()
    present = {"image_primary": 1, "image_wrist": 0, "proprio": 1, "timestep": 1}
    assert task["pad_mask_dict"] == present | {"language_instruction": 0}
    assert_same(seen["pad_mask_dict"], {key: [flag] * 2 for key, flag in present.items()})
    assert (task["language_instruction"], task["timestep"], row["dataset_name"]) == (
        b"",
        3,
        b"cart",
    )
    assert row["action_pad_mask"][..., 0].tolist() == [[1, 1, 0, 0], [1, 0, 0, 0]]
    assert not row["action_pad_mask"][..., 1].any()
    held_out = next(data.validation("cart"))
    assert held_out["action_pad_mask"].any(axis=(1, 2, 3)).tolist() == [1] * 3 + [0] * 5


def test_octos_goal_is_any_step_from_now_on_and_nothing_past_it_is_real(load):
    batch = load(OCTO | CAMERAS | {"goal": {}, "batch_size": 1600}).batch(0)
    steps, goals = batch["step_id"], batch["task"]["timestep"]
    assert np.bincount(goals[steps == 4]) == pytest.approx([0] * 4 + [50] * 4, abs=20)
    assert (goals >= steps).all() and (batch["task"]["proprio"][:, 0] == 100 + goals).all()
    assert (batch["task"]["image_primary"][:, 0, 0, 0] == 10 + goals).all()
    for row in range(100):
        for w, h in np.ndindex(2, 4):
            step = max(steps[row] - 1 + w, 0) + h
            assert batch["action"][row, w, h, 0] == min(step, 7)
            assert batch["action_pad_mask"][row, w, h, 0] == (step <= goals[row])
            assert batch["observation"]["task_completed"][row, w, h] == (step > goals[row])


@pytest.mark.parametrize(
    ("config", "distances"),
    [
        (OCTO | {"goal": {"horizon": 2}}, {0, 1, 2}),
        (OCTO | {"goal": {"horizon": 2, "source": "future"}}, {1, 2}),
        ({"goal": {"horizon": 2, "source": "onward"}}, {0, 1, 2}),
    ],
)
def test_uniform_goals_are_octos_default_and_serve_any_layout(load, config, distances):
    batch = load(config | {"batch_size": 200}).batch(0)
    goals = batch["task"]["timestep"] if "task" in batch else batch["goal"]["step_id"]
    assert set((goals - batch["step_id"])[batch["step_id"] < 7]) == distances


@pytest.mark.parametrize("feed", ["indexed", pytest.param("stream", marks=pytest.mark.long)])
def test_dropout_keeps_the_goal_or_the_text_and_both_in_validation(load, feed):
    data = load(DROPOUT | {"batch_size": 800, "feed": feed}, ["arm", "cart"])
    batch = next(data.batches())
    task, is_arm = batch["task"], batch["dataset_name"] == b"arm"
    has_goal, has_text = (
        task["pad_mask_dict"][k] for k in ("image_primary", "language_instruction")
    )
    assert (has_goal != has_text).all() and has_goal[~is_arm].all()
    assert has_goal[is_arm].mean() == pytest.approx(0.25, abs=0.1)
    assert ((task["language_instruction"] == TEXT.encode()) == has_text).all()
    for key in ("image_primary", "image_wrist", "proprio"):
        is_filled = task[key].reshape(800, -1).any(axis=1)
        assert (is_filled == task["pad_mask_dict"][key]).all() and not is_filled[has_text].any()
    # With the text alone, the task ends where the episode does.
    assert (task["timestep"][has_text] == 7).all()
    real = batch["action_pad_mask"][has_text, 1, :, 0].sum(axis=1)
    assert (real == np.minimum(8 - batch["step_id"][has_text], 4)).all()
    assert all(
        mask.all() for mask in next(data.validation("arm"))["task"]["pad_mask_dict"].values()
    )


def test_dropout_follows_from_the_step_and_row_and_decodes_no_dropped_goal(load, monkeypatch):
    data = load(DROPOUT)
    halves = data.batch(3, 0, 2), data.batch(3, 1, 2)
    assert_same(map_leaves(lambda *parts: np.concatenate(parts), *halves), load(DROPOUT).batch(3))
    decoded, decode = [], frames.decode
    monkeypatch.setattr(frames, "decode", lambda *args: decoded.append(1) or decode(*args))
    load(DROPOUT | {"n_obs": 1, "keep_image_prob": 0}).batch(0)
    assert len(decoded) == 8 * 2


def test_dropout_keeps_the_text_of_a_dataset_with_no_camera(load):
    data = load(DROPOUT | {"keep_image_prob": 1}, images={"primary": None, "wrist": None})
    assert data.batch(0)["task"]["pad_mask_dict"]["language_instruction"].all()


def test_openpi_has_its_keys_and_pads_what_is_normalised(load):
    data = load(OPENPI | CAMERAS | {"normalize": "bounds"}, ["arm", "cart"])
    slots = "base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb"
    assert forms(data.batch(0)) == {
        **{f"image/{slot}": ("uint8", 8, 224, 224, 3) for slot in slots},
        **{f"image_mask/{slot}": ("bool", 8) for slot in slots},
        "state": ("float32", 8, 32),
        "actions": ("float32", 8, 3, 32),
        "prompt": ("object", 8),
        **dict.fromkeys(IDS, ("int64", 8)),
    }
    arm, cart = row_of(data.sample("arm", 0, 6)), row_of(data.sample("cart", 0, 0))
    assert arm["state"] == pytest.approx([5 / 7, -5 / 7] + [0] * 30)
    assert arm["actions"][:, 1] == pytest.approx([5 / 7, 1, 1]) and not arm["actions"][:, 2:].any()
    assert (arm["prompt"], cart["prompt"]) == (TEXT, "")
    assert arm["image"]["base_0_rgb"][:, 0, 0].tolist() == [0] * 56 + [16] * 112 + [0] * 56
    for row, present in ((arm, [1, 1, 0]), (cart, [1, 0, 0])):
        assert [row["image_mask"][slot] for slot in slots] == present
        assert [row["image"][slot].any() for slot in slots] == present


@pytest.mark.parametrize(
    ("cameras", "base_left_right"),
    [
        (["wrist", "secondary", "primary"], ["primary", "wrist", "secondary"]),
        (["wrist"], [None, "wrist", None]),
        (["top", "side"], ["top", "side", None]),
        (["right_wrist", "left_wrist", "high"], ["high", "left_wrist", "right_wrist"]),
        (["primary", "base_0_rgb"], ["base_0_rgb", "primary", None]),
    ],
)
def test_openpis_slots_go_by_name_and_then_by_order(cameras, base_left_right):
    slots = camera_slots(cameras)
    names = "base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb"
    assert [slots.get(name) for name in names] == base_left_right


@pytest.mark.parametrize(
    ("config", "of_arm", "message"),
    [
        (OCTO | {"scales": [1]}, {}, "Drop `scales`"),
        (OCTO | {"transitions": True}, {}, "Drop `transitions`"),
        (OCTO | {"feed": "device"}, {}, "Drop `layout`"),
        (OCTO | {"action": []}, {}, "needs actions"),
        (
            OCTO | {"images": {"top": [4, 4], "image_top": [4, 4]}},
            {"images": {"image_top": "hand"}},
            "both be",
        ),
        (OPENPI | {"sequences": True}, {}, "Drop `sequences`"),
        (OPENPI | {"n_obs": 2}, {}, "Drop `n_obs`"),
        (OPENPI | {"goal": {}}, {}, "Drop `goal`"),
        (OPENPI | CAMERAS | {"augment": {"on_device": True}}, {}, "Drop `augment.on_device`"),
        (OPENPI | {"images": {"range": [4, 4]}}, {}, "no depth"),
        (
            OPENPI | {"images": CAMERAS["images"] | {"top": [4, 4], "hand": [4, 4]}},
            {},
            "at most three",
        ),
        (OPENPI, {"action_mask": "usable"}, "has an `action_mask`"),
        (OPENPI, {"state": {"state": ["state"] * 17}}, "has 34 columns"),
        ({"resize_with_pad": True, "augment": {"on_device": True}}, {}, "Drop one of the two"),
    ],
)
def test_what_a_layout_cannot_carry_is_refused_by_name(load, config, of_arm, message):
    with pytest.raises(TrackwayError, match=message):
        load(config, **of_arm)


def test_the_device_feed_refuses_a_layout_and_idle_dropout_is_warned_of(load, caplog):
    from train.common.device_feed import DeviceFeed

    with pytest.raises(TrackwayError, match="Drop `layout`"):
        DeviceFeed(load(OCTO | {"keep_image_prob": 0.5}))
    assert "`keep_image_prob` does nothing without goal images" in caplog.text


@pytest.mark.parametrize(
    ("frame", "box"),
    [
        ((480, 640), [168, 224, 28, 0]),
        ((180, 320), [126, 224, 49, 0]),
        ((171, 213), [179, 224, 22, 0]),  # 179.8 is rounded down, and the odd row goes below.
        ((300, 1), [224, 1, 0, 111]),
        ((18, 18), [223, 223, 0, 0]),  # In float64, 18 / (18 / 224) is just under 224.
    ],
)
def test_padding_rounds_as_openpi_does(frame, box):
    assert picture_box(frame, (224, 224)).tolist() == box


@pytest.mark.parametrize("feed", ["indexed", pytest.param("stream", marks=pytest.mark.long)])
def test_padding_leaves_its_bars_black_and_in_place_under_augmentation(load, feed):
    augment = {
        "scale_range": [0.5, 1],
        "aspect_ratio_range": [0.5, 2],
        "contrast_range": [0.5, 0.6],
    }
    images = dict.fromkeys(("top", "hand", "range"), (9, 8))
    data = load({"images": images, "augment": augment, "resize_with_pad": True, "feed": feed})
    wide, tall = np.zeros((2, 9, 8, 1), bool)
    wide[2:6], tall[:, 2:6] = True, True
    for batch in itertools.islice(data.batches(), 5):  # Later ones reuse memory.
        seen = batch["observation"]
        assert ((seen["image"]["top"] > 0) == wide).all()
        assert ((seen["image"]["hand"] > 0) == tall).all()
        assert (seen["depth_mask"]["range"] == wide).all()
        assert np.allclose(seen["depth"]["range"], 1.5 * wide)


@pytest.mark.long
@pytest.mark.parametrize("feed", ["indexed", "stream"])
def test_padding_follows_each_frame_where_they_differ_in_size(tmp_path, feed):
    import tensorflow_datasets as tfds

    sizes = [(18, 18), (9, 18), (30, 20), *((side, side) for side in range(19, 40))]
    top = tfds.features.Image(shape=(None, None, 3), encoding_format="png")
    far = tfds.features.Image(shape=(None, None, 1), dtype=np.uint16, encoding_format="png")
    white = [np.full((*size, 3), 255, np.uint8) for size in sizes]
    episode = {"observation": {"top": white, "far": [np.uint16(one[..., :1]) for one in white]}}
    path = write_rlds(tmp_path, {"observation": {"top": top, "far": far}}, {"train": [episode]})
    config = {"datasets": {"d": {"path": path, "val_split": "train"}}, "batch_size": len(sizes)}
    config |= {"images": dict.fromkeys(("top", "far"), (224, 224)), "resize_with_pad": True}
    batch = next(trackway.load(config | {"feed": feed}).validation("d"))
    for row, step in enumerate(batch["step_id"]):
        height, width = (int(side / (max(sizes[step]) / 224)) for side in sizes[step])
        expected = np.zeros((224, 224, 1), bool)
        expected[(224 - height) // 2 :, (224 - width) // 2 :][:height, :width] = True
        assert (batch["observation"]["image"]["top"][row] == 255 * expected).all()
        assert (batch["observation"]["depth_mask"]["far"][row] == expected).all()


def test_padding_reduces_a_jpeg_as_far_as_its_picture_allows(tmp_path):
    path = make_dataset(tmp_path / "d", [demo(1, top=smooth_frames(1, (32, 128)))])
    config = {"datasets": {"d": {"path": path}}, "batch_size": 1}
    padded = trackway.load(config | {"images": {"top": [32, 32]}, "resize_with_pad": True})
    plain = trackway.load(config | {"images": {"top": [8, 32]}})
    assert padded.structure.layouts["d"].cameras["top"].reduction == 4
    pixels, picture = (d.batch(0)["observation"]["image"]["top"][0, 0] for d in (padded, plain))
    np.testing.assert_array_equal(pixels, np.pad(picture, [(12, 12), (0, 0), (0, 0)]))


def test_the_processor_gives_a_row_of_octos_observation_and_task(load, tmp_path):
    images = {"images": dict.fromkeys(("primary", "wrist", "depth_primary"), (8, 8))}
    config = DROPOUT | images | {"goal": {"source": "final"}, "resize_with_pad": True}
    data = load(config | {"normalize": "gaussian"}, ["arm", "cart"])
    data.save_processor(tmp_path)
    processor = trackway.load_processor(tmp_path, "arm")
    for step in range(4):
        row = row_of(data.sample("arm", 0, step))
        del row["task"]["timestep"], row["task"]["pad_mask_dict"]["timestep"]
        first = (raw(0) | {"language_instruction": TEXT}, raw(7))
        inputs = processor.preprocess(*(first if step == 0 else [raw(step)]))
        assert_same(inputs, row["observation"] | {"task": row["task"]})
    np.testing.assert_allclose(processor.postprocess(row["action"][-1])[:, 0], [3, 4, 5, 6], 1e-5)

    processor.reset()
    with pytest.raises(TrackwayError, match=r"needs a goal.*Or give"):
        processor.preprocess(raw(0))
    inputs = processor.preprocess(raw(0) | {"language_instruction": TEXT})
    assert inputs["timestep_pad_mask"].tolist() == [False, True]
    filled = {key for key, leaf in flatten(inputs["task"]).items() if np.any(leaf != 0)}
    assert filled == {"language_instruction", "pad_mask_dict/language_instruction"}


def test_the_processor_gives_openpis_input_and_takes_its_padded_actions(load, tmp_path):
    data = load(OPENPI | CAMERAS | {"normalize": "gaussian"})
    data.save_processor(tmp_path)
    processor, row = trackway.load_processor(tmp_path), row_of(data.sample("arm", 0, 2))
    expected = {key: row[key] for key in ("image", "image_mask", "state")}
    assert_same(processor.preprocess(raw(2)), expected)
    assert_same(processor.preprocess(raw(2) | {"prompt": TEXT}), expected | {"prompt": TEXT})
    row["actions"][:, 2:] = 9
    for undo in (processor.postprocess, processor.unnormalize):
        np.testing.assert_allclose(undo(row["actions"]), [[2, 20], [3, 30], [4, 40]], 1e-5)


def test_the_processor_keeps_the_slots_that_cameras_took_by_order(load, tmp_path):
    data = load(OPENPI | {"images": {"top": [4, 4], "hand": [4, 4]}})
    data.save_processor(tmp_path)
    images = trackway.load_processor(tmp_path).preprocess(raw(2))["image"]
    assert_same(images, row_of(data.sample("arm", 0, 2))["image"])
    assert images["base_0_rgb"].max() == 12


@pytest.mark.long
def test_a_policy_pads_as_its_training_did(datasets, tmp_path):
    data = {"images": {"top": [8, 8]}, "state": ["state"], "resize_with_pad": True}
    train(tmp_path, {"d": datasets["arm"]["path"]}, data, steps=1)
    policy = trackway.load_policy(tmp_path)
    policy.observe(raw(2))
    column = policy.network_input()["observation"]["image"]["top"][0, 0, :, 0, 0]
    assert column.tolist() == [0, 0, 12, 12, 12, 12, 0, 0]


def test_a_processor_saved_before_layouts_acts_as_it_did(load, tmp_path):
    data = load(CAMERAS)
    data.save_processor(tmp_path)
    saved = json.loads((path := tmp_path / "processor.json").read_text())
    for key in ("layout", "pads_frames", "drops_goals"):
        del saved["spec"][key]
    saved["fingerprint"] = fingerprint({key: saved[key] for key in ("spec", "statistics")})
    path.write_text(json.dumps(saved))
    inputs = trackway.load_processor(tmp_path).preprocess(raw(0))
    assert_same(inputs, row_of(data.sample("arm", 0, 0))["observation"])


@pytest.mark.parametrize("config", [OCTO, DROPOUT, OPENPI | CAMERAS])
def test_tf_data_gives_a_layouts_batches(load, config):
    data = load(config, ["arm", "cart"])
    fed = list(itertools.islice(pipelines.batches(data, 2), 2))
    assert_same(fed, [as_tf_data_gives(data.batch(step)) for step in (2, 3)])


@pytest.mark.long
@pytest.mark.parametrize(
    "config",
    [
        OCTO | {"state": [], "extra": ["reward"]},
        DROPOUT | {"goal": {"source": "final"}, "images": {"wrist": [24, 12], "range": [5, 5]}},
        OCTO | {"action": {"action": {"relative_to": "state"}}, "n_obs": 3},
        OPENPI | {"images": {"primary": [4, 4]}},
    ],
)
def test_stream_gives_a_layouts_samples(load, config):
    indexed, stream = (load(config | {"feed": f}, ["arm", "cart"]) for f in ("indexed", "stream"))
    assert forms(next(stream.batches())) == forms(indexed.batch(0))
    for name, count in indexed.sizes.items():
        batch = next(stream.validation(name))
        assert batch.pop("valid").sum() == count
        for step in range(count):
            sample = as_tf_data_gives(indexed.sample(name, 0, step))
            assert_same(row_of(batch, slice(step, step + 1)), sample, 1e-6)


def test_reading_ahead_covers_all_that_octo_reads(bucket, tmp_path):
    episodes = [demo(30, n, top=smooth_frames(30, (16, 16), n)) for n in range(6)]
    folder = make_dataset(tmp_path / "d", episodes)
    config = OCTO | {"images": {"top": [8, 8]}, "goal": {}, "keep_image_prob": 0.5, "n_obs": 3}
    config |= {"batch_size": 4, "order": "global", "shuffle_bytes": 2000}
    url, language = bucket.upload(tmp_path / "d"), {"language": "episode_metadata/source_episode"}
    far, near = (
        trackway.load(config | {"datasets": {"d": {"path": p} | language}}) for p in (url, folder)
    )
    draws = far.schedule.order.draw(range(1), slice(0, 4))[:2]
    keys = far.schedule.row_keys(range(1), slice(0, 4))
    held = far.schedule.fetch(far.train, *draws, keys)
    bucket.forget()
    assert_same(far._assemble(far.train, *draws, keys, True, held), near.batch(0))
    assert not bucket.requests(url, SHARDS)


@pytest.mark.parametrize(
    ("config", "tables", "cameras"),
    [
        (DROPOUT, ["observation/proprio", "task/proprio", "action"], 4),
        (OPENPI | CAMERAS, ["state", "actions"], 3),
    ],
)
def test_the_mixtures_page_shows_a_layout(datasets, tmp_path, config, tables, cameras):
    (tmp_path / "c.json").write_text(json.dumps(config | {"datasets": datasets, "batch_size": 4}))
    trackway_prints("mix", tmp_path / "c.json", "--html", tmp_path / "m.html")
    rows = page_content(tmp_path / "m.html")["rows"]
    assert [key for key, _ in rows["tables"]] == tables
    for row in rows["shown"]:
        assert len(row["cameras"]) == cameras
        assert [flag for _, _, flag in row["cameras"][:2]] == [True, row["dataset"] == "arm"]
        assert np.shape(row["values"][-1]) == (8 if "task/proprio" in tables else 3, 2)


def test_open_x_takes_either_layout(public_data, tmp_path):
    shutil.copytree(public_data / "bridge_dataset", tmp_path / "bridge_dataset")
    config = trackway.open_x("bridge_dataset", tmp_path) | {"batch_size": 2}
    octo, openpi = (trackway.load(config | layout).batch(0) for layout in (OCTO, OPENPI))
    assert octo["observation"]["image_primary"].shape == (2, 2, 256, 256, 3)
    assert octo["action"].shape == (2, 2, 4, 7)
    assert not octo["observation"]["pad_mask_dict"]["image_wrist"].any()
    assert {pixels.shape for pixels in openpi["image"].values()} == {(2, 224, 224, 3)}
    assert [mask.all() for mask in openpi["image_mask"].values()] == [True, False, False]


def test_the_jax_example_learns(datasets):
    example = runpy.run_path(ROOT / "examples/octo_jax.py")
    losses = example["train"]({"datasets": datasets, "batch_size": 16} | CAMERAS, steps=100)
    assert np.mean(losses[-5:]) < 0.2 * losses[0]

import numpy as np

import trackway
from tests.support import demo, make_dataset, solid
from tests.support.foreign import write_rlds
from trackway.flags import read_config


def test_the_mazes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("medium", "umaze"):
        make_dataset(tmp_path / f"data/maze2d-{name}", [demo(1, state=4), demo(30, state=4)])
    data = trackway.load(read_config("configs/mixtures/mazes.py"))
    assert (data.shares, data.sizes["umaze"]) == ({"medium": 0.75, "umaze": 0.25}, 30)


def test_bridge_and_robomimic(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.chdir(tmp_path)
    vector, ones = tfds.features.Tensor(shape=(7,), dtype=np.float32), np.ones((4, 7), np.float32)
    features = {
        "observation": {"state": vector, "image_0": tfds.features.Image()},
        "action": vector,
    }
    episode = {"observation": {"state": ones, "image_0": solid((9, 9, 9))}, "action": ones}
    instruction = {"language_instruction": ["wipe"] * 4}
    bridge = write_rlds(
        tmp_path,
        features | {"language_instruction": tfds.features.Text()},
        {"train": [episode | instruction]},
    )
    cameras = dict.fromkeys(("agentview_image", "robot0_eye_in_hand_image"), solid((9, 9, 9)))
    lift = demo(4, robot0_eef_pos=ones[:, :3], robot0_eef_quat=ones[:, :4], **cameras) | {
        "actions": ones
    }
    make_dataset(tmp_path / "data/lift", [lift])
    bridge.parent.rename(tmp_path / "data/bridge_dataset")
    batch = trackway.load(
        read_config("configs/mixtures/bridge_and_robomimic.py") | {"batch_size": 4}
    ).batch(0)
    assert batch["observation"]["state"].shape == (4, 2, 9)
    # A stored 1 is open on one robot and closed on the other.
    np.testing.assert_array_equal(batch["action"][:, 0, 0], batch["dataset_id"])
    np.testing.assert_array_equal(batch["observation"]["image_mask"]["wrist"], batch["dataset_id"])
    assert sorted(batch["language_instruction"]) == ["", "wipe", "wipe", "wipe"]

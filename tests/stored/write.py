"""Writes a set of fixtures with this version: `python -m tests.stored.write tests/stored/v2`.

Run it once for each new format version. An existing set is never written again.
"""

import argparse
import importlib
import json
import os
import shutil
from pathlib import Path

import numpy as np

import trackway
from tests.support import make_dataset, smooth_frames
from tests.support.arm import waves, write_arm, write_clips
from tests.support.corridor import CORRIDOR
from tests.support.training import CONFIG_CLASSES
from trackway.checkpoints import list_checkpoints, write_checksums
from trackway.config import parse, to_json_data

DATA = {"datasets": {"corridor": {"path": "corridor"}}, "batch_size": 8}
SKILLS = {"latent_size": 2, "recurrent_size": 2, "hidden_dims": [4], "prior_dims": [4]}
OFFLINE = {"steps": 4, "save_freq": 2, "data": DATA}
ONLINE = {
    "env": CORRIDOR,
    "steps": 32,
    "save_freq": 16,
    "num_envs": 1,
    "batch_size": 4,
    "replay_capacity": 100,
    "sac": {"hidden_dims": [4], "critics": 2},
    "eval": {"episodes": 1, "videos": 0},
}
RUNS = {
    "bc": OFFLINE
    | {
        "data": DATA | {"n_obs": 2, "n_action": 4, "images": {"top": [16, 16]}},
        "network": {
            "hidden_dims": [4],
            "encoder": {"channels": [2]},
            "head": {"kind": "flow", "denoiser": {"width": 4, "blocks": 1}},
        },
    },
    "tseq": OFFLINE | {"data": DATA | {"scales": [2]}, "network": {"hidden_dims": [4]}},
    "skills": OFFLINE | {"network": SKILLS},
    "supe": ONLINE
    | {"data": DATA, "skills": "runs/skills", "start_training": 4, "rnd_features": 2},
    "spirl": ONLINE
    | {
        "data": DATA,
        "warmup_skills": 1,
        "pretrain": {"steps": 2, "network": SKILLS, "data": {"n_action": 4}},
    },
    "ppo": {
        "steps": 32,
        "save_freq": 16,
        "data": {"datasets": {"clips": {"path": "clips"}}},
        "env": {"model": "arm.xml", "scales": [1]},
        "network": dict.fromkeys(("encoder_dims", "decoder_dims", "value_dims"), (4,))
        | {"latent_size": 2},
        **dict.fromkeys(("num_envs", "unroll_length", "batch_size"), 4),
        **dict.fromkeys(("num_minibatches", "epochs", "scan_steps"), 1),
        "eval": {"videos": 0},
    },
}


def observation(policy, step):
    """Each field counts up from the step."""
    return {
        name: np.arange(step, step + field.size)
        .reshape(field.shape)
        .astype("u1" if field.is_image else "f4")
        for name, field in policy.observation_fields.items()
    }


def actions(run):
    policy = trackway.load_policy(run)
    return [policy.act(observation(policy, step)).tolist() for step in range(6)]


def write_datasets():
    rng, episodes = np.random.default_rng(0), []
    for seed in range(4):
        moves = rng.uniform(-1, 1, (6, 1)).astype(np.float32)
        observed = {
            "state": np.vstack([[seed], moves]).cumsum(0),
            "top": smooth_frames(7, (32, 32), seed),
        }
        parts = [
            {key: own[rows] for key, own in observed.items()} for rows in (slice(6), slice(1, 7))
        ]
        notes = {"timestamp": np.arange(6) / 10, "action_names": np.array([b"push"])}
        episodes.append({"obs": parts[0], "next_obs": parts[1], "actions": moves, **notes})
    make_dataset(Path("corridor"), episodes, chunk=2, scales=[1, 2], val_fraction=0.25)
    write_clips(Path("clips"), waves(3))
    write_arm(Path())
    Path("clips.hdf5").unlink()
    shutil.rmtree("clips/receipts")


def write_runs():
    for trainer, settings in RUNS.items():
        config = parse(CONFIG_CLASSES[trainer], settings | {"tensorboard": False, "curves": False})
        importlib.import_module(f"train.{trainer}").train(config, Path("runs", trainer))
    shutil.rmtree("runs/spirl-skills")
    for run in Path("runs").iterdir():
        # The one before the last, so that there is something left to resume.
        *earlier, _, last = list_checkpoints(run)
        for checkpoint in (*earlier, last):
            shutil.rmtree(checkpoint)
        for name in ("starts.json", "eval.json", "joints.png"):
            (run / name).unlink(missing_ok=True)
        for marker in run.rglob(
            "commit_success.txt"
        ):  # Orbax writes the folder's whole path there.
            marker.write_text("")
        write_checksums(*list_checkpoints(run))


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    write_datasets()
    write_runs()
    trackway.load(RUNS["bc"]["data"]).save_processor("processor")
    expected = {
        "batch": to_json_data(trackway.load(DATA | {"n_action": 2, "scales": [1, 2]}).batch(5)),
        "actions": {trainer: actions(f"runs/{trainer}") for trainer in RUNS},
    }
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)

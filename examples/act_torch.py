"""Drives an environment with what train_torch.py saved. It needs that folder, and no data.

For example: `python examples/act_torch.py my_model pointmaze-medium-v0`.
"""

import argparse
from pathlib import Path

import gymnasium
import torch
from train_torch import CHECKPOINT, make_model

import trackway
from train.envs.registry import fit_action, make_env


@torch.inference_mode()
def play(
    env: gymnasium.Env, model: torch.nn.Module, processor: trackway.Processor, seed: int
) -> bool:
    """Play one episode, and say whether it succeeded."""
    observation, _ = env.reset(seed=seed)
    processor.reset()
    while True:
        inputs = processor.preprocess(observation)  # One row of `batch["observation"]`.
        chunk = model(torch.tensor(inputs["state"])[None])[0]
        command = processor.postprocess(chunk[0].numpy())  # The first, in the dataset's units.
        action = fit_action(command, env.action_space)  # Clipped to its bounds.
        observation, _, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            return bool(info["success"])


def main() -> None:
    parser = argparse.ArgumentParser(description="Count the successes of a saved model.")
    parser.add_argument("folder", type=Path, help="what train_torch.py wrote")
    parser.add_argument("env", help="a Gymnasium id")
    parser.add_argument("--episodes", type=int, default=10)
    arguments = parser.parse_args()

    processor = trackway.load_processor(arguments.folder)
    saved = torch.load(arguments.folder / CHECKPOINT, weights_only=True)
    model = make_model(*saved["sizes"]).eval()
    model.load_state_dict(saved["model"])

    # As `gymnasium.make`, but a maze then observes `state` and `goal`, as in its recordings.
    with make_env(arguments.env) as env:
        successes = sum(play(env, model, processor, seed) for seed in range(arguments.episodes))
    print(f"{successes} of {arguments.episodes} episodes succeeded.")


if __name__ == "__main__":
    main()

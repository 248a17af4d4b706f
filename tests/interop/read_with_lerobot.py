"""Run by lerobot's own Python: `read_with_lerobot.py REQUEST OUT`. It saves what lerobot gives."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from lerobot.configs.default import DatasetConfig
from lerobot.configs.train import TrainPipelineConfig
from lerobot.datasets.dataset_tools import merge_datasets
from lerobot.datasets.factory import make_dataset
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.datasets.utils import dataset_to_policy_features
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig
from lerobot.policies.factory import make_policy, make_pre_post_processors


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def items(dataset):
    return [plain(dataset[row]) for row in range(len(dataset))]


def read(root, merge=False, **options):
    dataset = LeRobotDataset("local/export", root, **options)
    if merge:
        dataset = merge_datasets([dataset, dataset], "local/twice", Path(f"{root}-twice"))
    features = dataset_to_policy_features(dataset.features)
    return {
        "items": items(dataset),
        "stats": plain(dataset.meta.stats),
        "features": {key: [f.type.value, list(f.shape)] for key, f in features.items()},
    }


def train(root, policy):
    """One step, by the calls that `lerobot-train` makes."""
    shared = {"device": "cpu", "pretrained_backbone_weights": None, "push_to_hub": False}
    if policy == "act":
        sizes = {"dim_model": 32, "dim_feedforward": 32, "chunk_size": 4, "n_action_steps": 4}
        config = ACTConfig(**shared, **sizes)
    else:
        config = DiffusionConfig(**shared, down_dims=(16, 32), crop_shape=None)
    data = DatasetConfig("local/export", root, video_backend="pyav")
    dataset = make_dataset(TrainPipelineConfig(data, policy=config))
    network = make_policy(config, ds_meta=dataset.meta)
    preprocess, _ = make_pre_post_processors(config, dataset_stats=dataset.meta.stats)
    batch = preprocess(next(iter(torch.utils.data.DataLoader(dataset, len(dataset)))))
    loss, _ = network.forward(batch)
    loss.backward()
    return {"loss": loss.item(), "action": np.asarray(batch["action"]).tolist()}


if __name__ == "__main__":
    answers = {
        name: (train if "policy" in options else read)(**options)
        for name, options in json.loads(sys.argv[1]).items()
    }
    Path(sys.argv[2]).write_text(json.dumps(answers))

"""examples/train_torch.py, but each process also saves the batches that reached its loss."""

import os
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import train_torch

batches, masked_loss = [], train_torch.masked_loss


def keeping(model, batch):
    batches.append(batch)
    return masked_loss(model, batch)


if __name__ == "__main__":
    train_torch.masked_loss = keeping
    train_torch.main()
    torch.save(batches, f"rows-{os.environ['RANK']}.pt")

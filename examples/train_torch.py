"""Clones behaviour with PyTorch, on any number of processes. act_torch.py runs the result.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_torch.py data/maze my_model

Run it again to resume, on as many processes or on another number. docs/own-loop.md has every
command, from recording the data to acting.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

import trackway

BATCH_SIZE, N_OBS, N_ACTION = 256, 1, 4  # The processes share each batch.
CHECKPOINT, SAVE_EVERY = "checkpoint.pt", 500


class Batches(Dataset):
    """Item n is this process's rows of the batch for step n."""

    def __init__(self, data: trackway.Loader, rank: int, world_size: int) -> None:
        self.data, self.rank, self.world_size = data, rank, world_size

    def __getitem__(self, step: int) -> dict:
        return self.data.batch(step, self.rank, self.world_size)


def make_model(state_size: int, action_size: int, width: int = 128) -> nn.Module:
    """States [B, N_OBS, S] to a chunk of actions [B, N_ACTION, A], both normalised."""
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(N_OBS * state_size, width), nn.ReLU()),
        *(nn.Linear(width, width), nn.ReLU()),
        *(nn.Linear(width, width), nn.ReLU()),
        nn.Linear(width, N_ACTION * action_size),
        nn.Unflatten(1, (N_ACTION, action_size)),
    )


def masked_loss(model: nn.Module, batch: dict) -> torch.Tensor:
    error = model(batch["observation"]["state"]) - batch["action"]
    # DDP averages the processes' gradients. Dividing by each one's `mask.sum()` would bias that.
    return (error.square() * batch["action_mask"]).mean()


def train(dataset: str, out: Path, steps: int, workers: int) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    config = {"batch_size": BATCH_SIZE, "n_obs": N_OBS, "n_action": N_ACTION}
    data = trackway.load({"datasets": {"demos": {"path": dataset}}, **config})

    torch.manual_seed(0)
    sizes = sum(data.structure.state.values()), sum(data.structure.action.values())
    model = make_model(*sizes)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    start = 0  # The loader's whole state is the step.
    if (out / CHECKPOINT).exists():
        saved = torch.load(out / CHECKPOINT, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        start = saved["step"]

    def save(step: int) -> None:
        data.save_processor(out)
        states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save({"step": step, "sizes": sizes, **states}, out / "partial.pt")
        (out / "partial.pt").replace(out / CHECKPOINT)  # A crash leaves the last one whole.

    # Steps are the indices, and each item is a batch already.
    batches = Batches(data, rank, world_size)
    loader = DataLoader(batches, batch_size=None, sampler=range(start, steps), num_workers=workers)
    parallel_model = nn.parallel.DistributedDataParallel(model)
    for step, batch in enumerate(loader, start + 1):
        loss = masked_loss(parallel_model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (step % SAVE_EVERY == 0 or step == steps):
            save(step)
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Clone a dataset's behaviour. Run it by torchrun.")
    parser.add_argument("dataset", help="an RLDS dataset")
    parser.add_argument("out", type=Path, help="the folder for the weights and the processor")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=1, help="for each process; 0 for a bucket")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    try:
        train(**vars(arguments))
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

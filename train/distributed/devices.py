"""Which devices a run has, and whether it leaves a GPU unused."""

import collections
import itertools
import logging
import os
import re
import socket
import subprocess
import zlib
from pathlib import Path
from typing import Any

import jax

from trackway.extras import install_command, is_installed
from train.distributed import hosts

log = logging.getLogger("trackway.train")

_DEVICE_FILES = Path("/dev")
_CUDA_EXTRAS = "cuda13", "cuda12"


def list_devices() -> list[dict[str, Any]]:
    """The `count` of each `process`'s devices of one `platform` and `kind`, as JSON data."""
    counts = collections.Counter(
        (device.process_index, device.platform, device.device_kind) for device in jax.devices()
    )
    return [
        {"process": process, "platform": platform, "kind": kind, "count": count}
        for (process, platform, kind), count in sorted(counts.items())
    ]


def describe_devices() -> str:
    """Such as "4 x NVIDIA H100 (gpu) in each of processes 0 to 7"."""
    parts = []
    for (count, kind, platform), entries in itertools.groupby(
        list_devices(), lambda entry: (entry["count"], entry["kind"], entry["platform"])
    ):
        first, *rest = (entry["process"] for entry in entries)
        where = f"each of processes {first} to {rest[-1]}" if rest else f"process {first}"
        parts.append(f"{count} x {kind} ({platform}) in {where}")
    return "; ".join(parts)


def warn_of_unused_gpus() -> None:
    """Every process calls this, and the first on each host speaks for it."""
    host, platform = socket.gethostname(), jax.local_devices()[0].platform
    offered = 0 if _asks_for_the_cpu() else _count_offered_gpus()
    row = [zlib.crc32(host.encode()) >> 1, offered, len(jax.local_devices()) * (platform == "gpu")]
    every = hosts.gather(row)
    is_here = every[:, 0] == row[0]
    # Processes that are each given their own GPUs all number them from 0, so offers do not add up.
    offered, used = every[is_here, 1].max(), every[is_here, 2].sum()
    if used >= offered or is_here.argmax() != jax.process_index():
        return
    if platform == "cpu":
        log.warning(
            "%s has %s, but JAX is training on the CPU. %s To choose the CPU, set JAX_PLATFORMS=cpu.",
            *(host, "an NVIDIA GPU" if offered == 1 else f"{offered} NVIDIA GPUs", _remedy()),
        )
    elif platform == "gpu":
        log.warning(
            "The run uses %d of the %d GPUs of %s. With `--coordinator auto`, JAX gives each process "
            "one. Start one task for each GPU, as with `srun --ntasks-per-node=%d`, or give a single "
            "task all of them with JAX_LOCAL_DEVICE_IDS=%s.",
            *(used, offered, host, offered, ",".join(map(str, range(offered)))),
        )


def _asks_for_the_cpu() -> bool:
    settings = (jax.config.values.get(key) for key in ("jax_platforms", "jax_platform_name"))
    return any((setting or "").split(",")[0] == "cpu" for setting in settings)


def _count_offered_gpus() -> int:
    """The machine's NVIDIA GPUs that this process may use, found without CUDA."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return _count_gpus()
    # CUDA reads the list as far as the first entry that names no device, such as -1.
    names_a_device = re.compile(r"\s*(\d+|(GPU|MIG)-\S+)\s*").fullmatch
    listed = len(list(itertools.takewhile(names_a_device, visible.split(","))))
    return listed and min(listed, _count_gpus())


def _count_gpus() -> int:
    if files := list(_DEVICE_FILES.glob("nvidia[0-9]*")):
        # A scheduler leaves the files of other jobs' GPUs in sight, but not in reach.
        return sum(os.access(file, os.R_OK | os.W_OK) for file in files)
    try:  # WSL has no such files.
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return len(re.findall(r"^GPU \d+:", listing.stdout, re.MULTILINE))


def _remedy() -> str:
    for extra in _CUDA_EXTRAS:
        if is_installed(f"jax_{extra}_plugin"):
            return (
                f"Its {extra} plugin is installed, but did not start. Set JAX_PLATFORMS=cuda to see "
                "why, and check that `nvidia-smi` reports that CUDA version or a later one."
            )
    return (
        f"It has no CUDA plugin. Run: {install_command('cuda13')} (or the extra cuda12, if "
        "`nvidia-smi` reports CUDA 12)."
    )

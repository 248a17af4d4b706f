"""Double Diffusion Policy's PushT data: `python examples/mirror_pusht.py pusht.zarr both.zarr`.

The table, the T and its goal are symmetric about one diagonal, so each episode's mirror image is a
demonstration too. A loader's `transform` cannot change frames, so this is done before converting.
"""

import argparse
import math

import numpy as np
import zarr

SIDE = 512


def mirrored(steps: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Reflect `state` [T, 5], `action` [T, 2] and `img` [T, H, W, 3]."""
    places, angle = np.split(steps["state"], [4], axis=1)
    return {
        "state": np.hstack([SIDE - places[:, [1, 0, 3, 2]], (math.pi / 2 - angle) % math.tau]),
        "action": SIDE - steps["action"][:, ::-1],
        "img": steps["img"][:, ::-1, ::-1].swapaxes(1, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("out")
    paths = parser.parse_args()
    source, out = zarr.open_group(paths.source, mode="r"), zarr.open_group(paths.out, mode="w-")
    steps = {key: np.asarray(source[f"data/{key}"]) for key in ("state", "action", "img")}
    steps["img"] = steps["img"].astype(np.uint8)
    for key, values in mirrored(steps).items():
        both = np.concatenate([steps[key], values])
        out.create_array(f"data/{key}", data=both, chunks=(256, *both.shape[1:]))
    ends = np.asarray(source["meta/episode_ends"])
    out.create_array("meta/episode_ends", data=np.concatenate([ends, ends[-1] + ends]))


if __name__ == "__main__":
    main()

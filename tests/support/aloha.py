"""Episodes as ALOHA's scripts record them."""

import cv2
import numpy as np

from tests.support import write_hdf5


def write_aloha(path, frames, order=None, **more):
    """With `order`, frames become padded JPEGs. "bgr" is what the stock scripts produce."""
    steps, rng = len(frames), np.random.default_rng(0)
    arrays = {
        "action": rng.normal(size=(steps, 14)),
        "observations/qpos": rng.normal(size=(steps, 14)),
    }
    jpegs = []
    if order:
        given = frames if order == "bgr" else frames[..., ::-1]
        jpegs = [cv2.imencode(".jpg", np.ascontiguousarray(frame))[1].tobytes() for frame in given]
        width = max(map(len, jpegs)) + 9
        frames = np.stack([np.frombuffer(jpeg.ljust(width, b"\0"), np.uint8) for jpeg in jpegs])
        arrays["compress_len"] = np.float32([list(map(len, jpegs))])
    write_hdf5(
        path, arrays | {"observations/images/top": frames} | more, {"/": {"compress": bool(order)}}
    )
    return jpegs

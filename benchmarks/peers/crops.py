"""OpenCV's two ways to crop and resize a frame, for either peer."""

import cv2
import numpy as np

cv2.setNumThreads(0)  # The loaders already fill the cores.


def crop_into(out: np.ndarray, frame: np.ndarray, box: tuple[int, int, int], method: str) -> None:
    """Both methods are bilinear. Which is faster depends on OpenCV's version."""
    (side, top, left), (height, width) = box, out.shape[:2]
    crop = frame[top : top + side, left : left + side]
    if method == "cv2.resize":
        cv2.resize(crop, (width, height), out, interpolation=cv2.INTER_LINEAR)
        return
    x, y = side / width, side / height
    matrix = np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    cv2.warpAffine(crop, matrix, (width, height), out, flags, cv2.BORDER_REPLICATE)

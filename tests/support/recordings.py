"""The reader and the builder of docs/own-format.md, and files in their format."""

import json
import re

import cv2

from tests.support import ROOT, smooth_frames

READER, BUILDER = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/own-format.md").read_text(), re.S
)


def write_recordings(folder, count, steps=3):
    jpegs = [cv2.imencode(".jpg", frame)[1].tobytes() for frame in smooth_frames(steps)]
    for number in range(count):
        (folder / f"take{number}").mkdir(parents=True)
        rows = [{"joints": [number, step], "command": [step]} for step in range(steps)]
        log = {"steps": rows, "succeeded": True, "task": "wave"}
        (folder / f"take{number}.json").write_text(json.dumps(log))
        for step, jpeg in enumerate(jpegs):
            (folder / f"take{number}/{step}.jpg").write_bytes(jpeg)
    return jpegs

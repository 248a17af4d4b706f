"""Shared by the export tests: a dataset with known numbers, and a plain reader of LeRobot's files."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import trackway
from pipelines import export as exporting
from tests.support import convert, smooth_frames
from trackway.trees import flatten

READER = '''
import numpy as np
from pipelines.sources import Entry, Episode, Numbers, Reader

class Arm(Reader):
    """At step t of episode e, `state` is [e, t + 1e-12] and the action [e, -t - 1]."""

    patterns, keeps_extra = ("*.npy",), True

    def entries(self):
        return [Entry(str(e), split="train" if e < 4 else "val") for e in range(5)]

    def read(self, name):
        e = int(name)
        taken, has_final = 6 + e, e != 1
        t = np.arange(taken + has_final)
        frames = np.load(self.path)[e : e + len(t)]
        observation = {
            "state": np.stack([np.full(len(t), e), t + 1e-12], 1),
            "front": frames,
            "wrist/grid": frames[:, :9, :7],
            "depth": np.full((len(t), 32, 32), 100, np.uint16) * t[:, None, None].astype(np.uint16),
            "far_depth": np.float32(frames[..., :1]) / 7,
            "skin": Numbers(frames[:, :4, :4]),
            "touching": t % 2 == 0,
            "count": t * 10**17,
            "mode": np.array([f"mode {step}" for step in t], object),
        }
        return Episode(
            observation,
            np.float32([[e, -step - 1] for step in range(taken)]),
            np.arange(taken) / 3,
            terminated=e != 3,
            has_final_observation=has_final,
            language_instruction=["reach"] * 3 + [f"lift {e % 2}"] * (len(t) - 3),
            extra={"infos/index": np.int32(t), "index": np.int16(-t), "next.success": t > 1},
            metadata={"robot_type": "arm", "goal": np.float32([e, 0.1])},
            fps=10,
            timestamps=100 + t / 10 + 0.003 * (t % 3),
            names={"state": ["episode", "step"], "action": ["lift", "turn"]},
        )
'''
# Episode 0 loses its terminal end, 2 only its start, and 3 only its filler.
EDITS = {
    0: {"keep": [2, 5], "instruction": "öffne <b>", "labels": ["slow", "good"], "note": "by\nhand"},
    1: {"exclude": True},
    2: {"keep": [6, 9], "labels": ["good"]},
    3: {"keep": [0, 9]},
}
# The stored episode and step of each row, under `EDITS`.
ROWS = [(0, 2), (0, 3), (0, 4), (2, 6), (2, 7)]
ROWS += [(3, t) for t in range(9)] + [(4, t) for t in range(10)]
FRAMES = smooth_frames(16, (32, 48))


def arm_dataset(folder):
    """Episodes of 6 to 10 actions. All but 1 have a filler, all but 3 terminate, and 4 is `val`."""
    (folder / "raw").mkdir(parents=True)
    (folder / "arm.py").write_text(READER)
    np.save(folder / "raw/frames.npy", FRAMES)
    settings = {"chunk": 3, "scales": [2], "shard_bytes": 50_000}
    convert(folder / "raw", folder / "arm", format=folder / "arm.py", **settings)
    return folder / "arm"


def three_parts(arm):
    """The `shard_bytes` at which, under `EDITS`, only the first two episodes share their files."""
    return sum(path.stat().st_size for path in arm.glob("*.tfrecord-*")) // 4


def write_edits(path, episodes):
    path.write_text(json.dumps({"episodes": episodes}))
    return path


def export(dataset, out, format, edits=None, workers=1, beam_options=None, **settings):
    if isinstance(edits, dict):
        edits = write_edits(out.with_name("edits.json"), edits)
    options = {"edits": edits, "workers": workers, "beam_options": beam_options}
    return exporting.export(dataset, out, {"format": format, **settings}, **options)


def meta(folder, name="info"):
    return json.loads((folder / f"meta/{name}.json").read_text())


def table(folder, under="data"):
    """As LeRobot reads it: every file, in the order of their names."""
    paths = sorted((folder / under).glob("*/*.parquet"))
    return pa.concat_tables([pq.read_table(path) for path in paths]).to_pydict()


def row_tasks(folder):
    import pandas as pd

    tasks = pd.read_parquet(folder / "meta/tasks.parquet")
    assert tasks["task_index"].tolist() == list(range(len(tasks)))
    return [tasks.iloc[number].name for number in table(folder)["task_index"]]


def pillow(cell):
    return np.asarray(Image.open(io.BytesIO(cell["bytes"])))


def stored_steps(folder, split):
    """Each episode's step fields and `has_filler`, with frames decoded."""
    return [
        {
            key: np.asarray(values)
            for key, values in flatten(episode).items()
            if not key.startswith("episode_metadata/")
        }
        | {"has_filler": np.asarray(episode.has_filler)}
        for episode in trackway.episodes(folder, split)
    ]


def assert_identical(first, second, without=()):
    """Lists of `stored_steps`, down to their types."""
    assert len(first) == len(second) > 0
    for one, other in zip(first, second, strict=True):
        assert one.keys() - set(without) == other.keys() - set(without)
        for key in one.keys() - set(without):
            np.testing.assert_array_equal(one[key], other[key], key, strict=True)


def contents(folder):
    """Each file's bytes, without what records the job or the times of files."""
    paths = (path for path in folder.rglob("*") if path.is_file() and "receipts" not in path.parts)
    return {str(p.relative_to(folder)): p.read_bytes() for p in paths if p.suffix != ".zip"}

"""LeRobot datasets whose frames show their own episode and step."""

import json
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FPS = 30


def painted(number, camera=0):
    """Sixteen blocks, black or white, that spell a number in binary."""
    bits = ((number * 2 + camera) >> np.arange(16)) & 1
    return (
        np.kron(bits.reshape(4, 4), np.full((16, 16), 255))[..., None].repeat(3, 2).astype(np.uint8)
    )


def read_painted(frame):
    bits = frame[8::16, 8::16, 0].ravel() > 127
    return divmod(int(bits @ (1 << np.arange(16))), 2)


def write_video(path, frames, codec="libx264", fps=FPS, skip=None):
    """With `skip`, the video has no frame at that frame's time."""
    # Under root, SVT-AV1 gives its caller real-time priority, which every process that a later test
    # starts would inherit, and starve the machine with. A thread of its own takes that with it.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_encode, path, frames, codec, fps, skip).result()


def _encode(path, frames, codec, fps, skip):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, fps, options={"g": "7"})
        stream.height, stream.width, stream.pix_fmt = 64, 64, "yuv420p"
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number
            if number != skip:
                container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _write_parquet(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def write_lerobot(root, lengths, version, codec="libx264", rollovers=None):
    """Frame and state n are row n of the dataset. In v3, camera c starts a file at `rollovers[c]`."""
    rollovers = {"top": len(lengths)} if rollovers is None else rollovers
    keys = {f"observation.images.{camera}": at for camera, at in rollovers.items()}
    starts = np.cumsum([0, *lengths]).tolist()
    features = {key: {"dtype": "video", "shape": [64, 64, 3]} for key in keys}
    features |= {"observation.state": {"dtype": "float32", "shape": [2]}}
    features |= {
        "action": {"dtype": "float32", "shape": [1]},
        "task_index": {"dtype": "int64", "shape": [1]},
        "timestamp": {"dtype": "float32", "shape": [1]},
    }
    rows = np.arange(starts[-1], dtype=np.float32)
    owners = np.repeat(np.arange(len(lengths)), lengths)
    steps = np.concatenate([np.arange(length) for length in lengths])
    table = pa.table(
        {
            "observation.state": list(np.stack([rows, -rows], 1)),
            "action": rows,
            "episode_index": owners,
            "frame_index": steps,
            "timestamp": np.float32(steps / FPS),
            "task_index": owners % 2,
        }
    )
    episodes = [
        {"episode_index": number, "length": length} for number, length in enumerate(lengths)
    ]
    info = {"codebase_version": version, "fps": FPS, "features": features, "chunks_size": 2}
    (root / "meta").mkdir(parents=True)

    def video(path, camera, first, stop):
        write_video(
            path, [painted(row, camera) for row in range(starts[first], starts[stop])], codec
        )

    if version == "v3.0":
        info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        _write_parquet(root / "data/chunk-000/file-000.parquet", table)
        _write_parquet(
            root / "meta/tasks.parquet",
            pa.table({"task_index": [0, 1], "__index_level_0__": ["push", "pull"]}),
        )
        for episode in episodes:
            episode |= {"data/chunk_index": 0, "data/file_index": 0}
        for camera, (key, at) in enumerate(keys.items()):
            for file, (first, stop) in enumerate([(0, at), (at, len(lengths))]):
                if first < stop:
                    video(root / f"videos/{key}/chunk-000/file-{file:03}.mp4", camera, first, stop)
                for number in range(first, stop):
                    drift = 0.3 * np.sin(number)
                    episodes[number] |= {
                        f"videos/{key}/chunk_index": 0,
                        f"videos/{key}/file_index": file,
                        f"videos/{key}/from_timestamp": (starts[number] - starts[first] + drift)
                        / FPS,
                        f"videos/{key}/to_timestamp": (starts[number + 1] - starts[first] + drift)
                        / FPS,
                    }
        _write_parquet(
            root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(episodes)
        )
    else:
        info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        info["video_path"] = (
            "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        )
        tasks = [{"task_index": 0, "task": "push"}, {"task_index": 1, "task": "pull"}]
        for name, lines in {"episodes": episodes, "tasks": tasks}.items():
            (root / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
        for number, length in enumerate(lengths):
            place = {"episode_chunk": number // 2, "episode_index": number}
            _write_parquet(
                root / info["data_path"].format(**place), table.slice(starts[number], length)
            )
            for camera, key in enumerate(keys):
                video(
                    root / info["video_path"].format(video_key=key, **place),
                    camera,
                    number,
                    number + 1,
                )
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def edit_info(root, features=None, **values):
    """Change meta/info.json. A feature of None is removed, and any other is merged in."""
    info = json.loads((root / "meta/info.json").read_text())
    for key, feature in (features or {}).items():
        merged = info["features"].pop(key, {}) | (feature or {})
        info["features"] |= {key: merged} if feature else {}
    (root / "meta/info.json").write_text(json.dumps(info | values))
    return root


def edit_episodes(root, change):
    """Replace the rows of meta/episodes with `change(rows)`."""
    if (path := root / "meta/episodes.jsonl").exists():
        rows = change([json.loads(line) for line in path.read_text().splitlines()])
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        path = root / "meta/episodes/chunk-000/file-000.parquet"
        pq.write_table(pa.Table.from_pylist(change(pq.read_table(path).to_pylist())), path)
    return root


def edit_rows(root, change):
    """Replace each table in data/ with `change(table)`."""
    for path in root.glob("data/*/*.parquet"):
        pq.write_table(change(pq.read_table(path)), path)
    return root


def add_feature(root, key, values, dtype="float32", shape=(1,), **feature):
    """To a dataset of one data file."""
    column = values
    if isinstance(values, np.ndarray):
        column = pa.array(values.ravel())
        for width in values.shape[:0:-1]:
            column = pa.FixedSizeListArray.from_arrays(column, width)
    edit_rows(root, lambda table: table.append_column(key, [column]))
    return edit_info(root, {key: {"dtype": dtype, "shape": list(shape), **feature}})

import io
import json
import re
import shutil

import av
import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from pipelines.conversion.settings import Settings
from pipelines.conversion.steps import Steps
from pipelines.sources.formats import Format, detect
from pipelines.sources.listing import Listing
from tests.support import convert, read_episodes
from tests.support.lerobot import (
    FPS,
    add_feature,
    edit_episodes,
    edit_info,
    edit_rows,
    painted,
    read_painted,
    write_lerobot,
    write_video,
)
from trackway import TrackwayError
from trackway.config import parse

LEROBOT = Format.find("lerobot_dataset")
TOP = "observation.images.top"
VIDEO = {
    "v2.1": f"videos/chunk-000/{TOP}/episode_000000.mp4",
    "v3.0": f"videos/{TOP}/chunk-000/file-000.mp4",
}
both_versions = pytest.mark.parametrize("version", VIDEO)


def assert_frames_match_rows(folder, lengths, cameras):
    episodes = read_episodes(folder)
    assert [len(episode["action"]) for episode in episodes] == lengths
    row = 0
    for number, episode in enumerate(episodes):
        assert set(episode["language_instruction"]) == {[b"push", b"pull"][number % 2]}
        for step, state in enumerate(episode["observation/state"]):
            assert state.tolist() == [row, -row]
            for index, camera in enumerate(cameras):
                assert read_painted(episode[f"observation/{camera}"][step]) == (row, index)
            row += 1


@pytest.mark.parametrize("codec", ["libx264", "libsvtav1"])
def test_every_frame_matches_its_row_across_rollovers(tmp_path, codec):
    lengths = [3 + number % 5 for number in range(60)]
    write_lerobot(tmp_path / "raw", lengths, "v3.0", codec, rollovers={"top": 23, "wrist": 41})
    convert(tmp_path / "raw", tmp_path / "out")
    assert_frames_match_rows(tmp_path / "out", lengths, ["top", "wrist"])


@pytest.mark.parametrize("version", ["v2.0", "v2.1"])
def test_lerobot_v2_follows_its_path_templates(tmp_path, version):
    convert(write_lerobot(tmp_path / "raw", [4, 9, 2], version), tmp_path / "out")
    assert_frames_match_rows(tmp_path / "out", [4, 9, 2], ["top"])


def test_lerobot_v3_gathers_an_episode_whose_rows_lie_apart(tmp_path):
    raw = write_lerobot(tmp_path / "raw", [3, 2, 2], "v3.0")
    path = raw / "data/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(path).take([5, 0, 3, 1, 6, 4, 2]), path, row_group_size=3)
    convert(raw, tmp_path / "out")
    assert_frames_match_rows(tmp_path / "out", [3, 2, 2], ["top"])


def test_a_missing_camera_is_named_and_can_be_left_out(tmp_path):
    raw = write_lerobot(tmp_path / "raw", [4, 3], "v2.1", rollovers={"top": 0, "wrist": 0})
    shutil.rmtree(raw / "videos/chunk-000/observation.images.wrist")
    with pytest.raises(TrackwayError, match=r"is missing.*--exclude observation\.images\.wrist"):
        convert(raw, tmp_path / "out")
    convert(raw, tmp_path / "out", exclude="observation.images.wrist")
    assert_frames_match_rows(tmp_path / "out", [4, 3], ["top"])


def test_a_short_video_is_named(tmp_path):
    raw = write_lerobot(tmp_path / "raw", [4, 6], "v2.1")
    write_video(
        raw / "videos/chunk-000/observation.images.top/episode_000001.mp4",
        [painted(0)] * 5,
        "libx264",
    )
    with pytest.raises(TrackwayError, match=r"episode 1.*episode_000001\.mp4 has no frame 5"):
        convert(raw, tmp_path / "out")


def test_a_sources_own_splits_are_kept(tmp_path):
    raw = write_lerobot(tmp_path / "raw", [2, 2, 2], "v3.0")
    info = json.loads((raw / "meta/info.json").read_text())
    (raw / "meta/info.json").write_text(
        json.dumps(info | {"splits": {"train": "0:2", "val": "2:3"}})
    )
    assert [e["split"] for e in convert(raw, tmp_path / "out")["episodes"]] == [
        "train",
        "train",
        "val",
    ]


def read(root, **settings):
    """Each episode's steps, and the warnings about the dataset."""
    settings = parse(Settings, settings)
    with LEROBOT.open(root, settings.options, settings.request) as reader:
        entries = list(reader.entries())
        return [Steps(reader.read(e.name), settings, False) for e in entries], reader.warnings


def decoded(steps, camera="top"):
    frames = steps.columns[f"observation/{camera}"]
    return [cv2.imdecode(np.frombuffer(frame, np.uint8), cv2.IMREAD_UNCHANGED) for frame in frames]


def shown(steps):
    return [read_painted(frame)[0] for frame in decoded(steps)]


def row_numbers(episodes):
    return [steps.columns["action"][:, 0].tolist() for steps in episodes]


def rows_only(root, lengths=(3,), version="v3.0"):
    return write_lerobot(root, lengths, version, rollovers={})


def retime(root, change):
    def edit(table):
        seconds = change(table["timestamp"].to_numpy())
        return table.drop_columns("timestamp").append_column("timestamp", [seconds])

    return edit_rows(root, edit)


def set_spans(root, *spans):
    keys = [f"videos/{TOP}/{end}_timestamp" for end in ("from", "to")]
    times = [dict(zip(keys, np.divide(span, FPS), strict=True)) for span in spans]
    edit_episodes(root, lambda rows: [row | t for row, t in zip(rows, times, strict=True)])


@both_versions
@pytest.mark.parametrize("kept", [[3, 4, 5, 8], [0, 1], [0, 2, 4, 6, 8], [9], [5, 3, 4]])
def test_trimmed_rows_keep_their_own_frames(tmp_path, version, kept):
    edit_rows(write_lerobot(tmp_path, [10], version), lambda table: table.take(kept))
    [steps], _ = read(tmp_path)
    assert shown(steps) == row_numbers([steps])[0] == sorted(kept)
    assert "not as many as meta/episodes" in steps.warnings[0]
    assert steps.columns["timestamp"] == pytest.approx(np.sort(kept) / FPS)


def test_trimmed_rows_without_timestamps_go_by_their_frame_index(tmp_path):
    raw = write_lerobot(tmp_path, [6], "v2.1")
    assert shown(read(edit_rows(raw, lambda t: t[2:].drop_columns("timestamp")))[0][0]) == [
        2,
        3,
        4,
        5,
    ]


def test_a_discarded_takes_frames_are_passed_over(tmp_path):
    write_lerobot(tmp_path, [3, 2], "v3.0")
    write_video(tmp_path / VIDEO["v3.0"], map(painted, [0, 1, 2, 90, 91, 3, 4, 92]))
    set_spans(tmp_path, (0, 5), (5, 8))
    episodes, warnings = read(tmp_path)
    assert [shown(steps) for steps in episodes] == [[0, 1, 2], [3, 4]]
    assert not warnings and not any(steps.warnings for steps in episodes)


def test_rows_never_take_the_next_episodes_frames(tmp_path):
    write_lerobot(tmp_path, [4, 3], "v3.0")
    set_spans(tmp_path, (0, 3), (4, 7))
    first = read(tmp_path)[0][0]
    assert shown(first) == [0, 1, 2, 3] and "`to_timestamp`" in first.warnings[0]
    set_spans(tmp_path, (0, 3), (3, 6))
    with pytest.raises(TrackwayError, match="3 frames for 4 rows"):
        read(tmp_path)


@both_versions
@pytest.mark.parametrize("clock", [lambda t: t + 1 / FPS, lambda t: 1.4 * t, lambda t: 0 * t])
def test_as_many_frames_as_rows_pair_in_order_with_a_warning(tmp_path, version, clock):
    episodes, _ = read(retime(write_lerobot(tmp_path, [4, 3], version), clock))
    assert [shown(steps) for steps in episodes] == [[0, 1, 2, 3], [4, 5, 6]]
    assert all(steps.warnings[0].startswith(TOP) for steps in episodes)


@both_versions
@pytest.mark.parametrize(
    ("fps", "expected"),
    [(90, [0, 3, 6, 9, 12, 15]), (50, [0, 2, 3, 5, 7, 8]), (10, [0, 0, 0, 1, 1, 1])],
)
def test_a_video_at_another_rate_is_sampled_by_time(tmp_path, version, fps, expected):
    write_lerobot(tmp_path, [6], version)
    write_video(tmp_path / VIDEO[version], map(painted, range(fps // 5)), fps=fps)
    [steps], _ = read(tmp_path)
    assert shown(steps) == expected
    assert bool(steps.warnings) == (fps < FPS)


@both_versions
def test_a_dropped_frame_is_refused_as_one(tmp_path, version):
    write_lerobot(tmp_path, [6], version)
    write_video(tmp_path / VIDEO[version], map(painted, range(6)), skip=3)
    with pytest.raises(TrackwayError, match=r"has no frame 3 .* skips it"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("cuts", "listed"), [([5], [0, 0, 1]), ([4], [0, 0, 0]), ([3, 5], [0, 7, 2])]
)
def test_rows_are_read_from_whichever_files_hold_them(tmp_path, cuts, listed):
    path = rows_only(tmp_path, [2, 4, 2]) / "data/chunk-000/file-000.parquet"
    table = pq.read_table(path)
    for number, (start, stop) in enumerate(zip([0, *cuts], [*cuts, 8], strict=True)):
        pq.write_table(table[start:stop], path.with_name(f"file-{number:03}.parquet"))
    edit_episodes(
        tmp_path, lambda rows: [r | {"data/file_index": listed[r["episode_index"]]} for r in rows]
    )
    episodes, warnings = read(tmp_path)
    assert row_numbers(episodes) == [[0, 1], [2, 3, 4, 5], [6, 7]]
    assert not warnings and not any(steps.warnings for steps in episodes)
    path.with_name("file-001.parquet").write_bytes(b"PAR1")
    with pytest.raises(TrackwayError, match=r"file-001\.parquet is cut short"):
        read(tmp_path)


def test_a_stale_video_index_is_mended_or_reported(tmp_path):
    write_lerobot(tmp_path, [3, 2, 2], "v3.0", rollovers={"top": 1})
    set_spans(tmp_path, (0, 3), (0, 2), (2, 4))
    edit_episodes(tmp_path, lambda r: [r[0], r[1] | {f"videos/{TOP}/file_index": 0}, r[2]])
    assert [shown(steps) for steps in read(tmp_path)[0]] == [[0, 1, 2], [3, 4], [5, 6]]
    episodes, _ = read(edit_episodes(tmp_path, lambda rows: rows[:2]))
    assert "also gives the episode before" in episodes[1].warnings[0]


def test_a_v2_file_with_another_episodes_rows_is_reported(tmp_path):
    first, second = sorted(rows_only(tmp_path, [2, 2], "v2.1").glob("data/*/*"))
    tables = [pq.read_table(first), pq.read_table(second)]
    pq.write_table(tables[0], second)
    assert "`episode_index` is not" in read(tmp_path)[0][1].warnings[0]
    pq.write_table(pa.concat_tables(tables), first)
    with pytest.raises(TrackwayError, match="rows of several episodes"):
        read(tmp_path)


def test_a_missing_file_does_not_pass_for_trimmed_rows(tmp_path):
    edit_rows(rows_only(tmp_path, [4, 2]), lambda table: table[:2])
    edit_episodes(tmp_path, lambda rows: [rows[0], rows[1] | {"data/file_index": 1}])
    with LEROBOT.open(tmp_path, {}) as reader, pytest.raises(TrackwayError, match=r"001.*missing"):
        reader.read("0")


def test_v2_files_are_read_from_another_chunk(tmp_path):
    episodes, _ = read(edit_info(write_lerobot(tmp_path, [1, 1, 2], "v2.1"), chunks_size=1000))
    assert shown(episodes[2]) == row_numbers(episodes)[2] == [2, 3]


def test_rows_that_data_holds_twice_are_never_doubled(tmp_path):
    path = rows_only(tmp_path) / "data/chunk-000/file-000.parquet"
    shutil.copy(path, path.with_name("file-001.parquet"))
    episodes, [warning] = read(tmp_path)
    assert row_numbers(episodes) == [[0, 1, 2]] and "file-001.parquet are not stored" in warning
    with pytest.raises(TrackwayError, match="holds it twice"):
        read(edit_rows(tmp_path, lambda table: pa.concat_tables([table, table])))


@both_versions
def test_episodes_that_are_unlisted_or_listed_twice_are_reported(tmp_path, version):
    edit_episodes(rows_only(tmp_path, [2, 2, 2], version), lambda rows: [rows[0], rows[2], rows[2]])
    episodes, warnings = read(edit_info(tmp_path, total_episodes=3))
    assert row_numbers(episodes) == [[0, 1], [4, 5]]
    for warning, text in zip(
        warnings, ["episode 1, not", "repeats episode 2", "counts 3"], strict=True
    ):
        assert text in warning


@both_versions
def test_tasks_that_disagree_are_reported_and_either_can_be_stored(tmp_path, version):
    edit_episodes(
        rows_only(tmp_path, [1, 1], version), lambda rs: [r | {"tasks": ["pull"]} for r in rs]
    )
    (first, second), _ = read(tmp_path)
    assert first.columns["language_instruction"] == [b"push"] and not second.warnings
    assert "'push', which is stored, and meta/episodes" in first.warnings[0]
    first = read(tmp_path, options={"tasks": "episodes"})[0][0]
    assert first.columns["language_instruction"] == [b"pull"] and not first.warnings


def test_a_task_number_with_two_texts_goes_by_the_listed_one(tmp_path):
    rows_only(tmp_path, [1], "v2.1")
    lines = [json.dumps({"task_index": 0, "task": task}) for task in ("lift", "drop")]
    (tmp_path / "meta/tasks.jsonl").write_text("\r\n".join(lines), "utf-8-sig")
    with pytest.raises(TrackwayError, match="no single task for its rows' task_index 0"):
        read(tmp_path)
    edit_episodes(tmp_path, lambda rows: [rows[0] | {"tasks": ["drop"]}])
    assert read(tmp_path)[0][0].columns["language_instruction"] == [b"drop"]


def test_datasets_in_one_folder_keep_their_own_tasks_and_share_one_order(tmp_path):
    for name, task, names, fps in (("a", "lift", "xy", 30), ("b", "drop", "yx", 10)):
        raw = retime(rows_only(tmp_path / "raw" / name, [2], "v2.1"), lambda t, f=fps: t * FPS / f)
        (raw / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": task}))
        edit_info(raw, {"observation.state": {"names": list(names)}}, fps=fps, robot_type=name)
    manifest = convert(tmp_path / "raw", tmp_path / "out")
    assert manifest["names"] == {"observation/state": ["x", "y"]} and not manifest["unused_fields"]
    assert manifest["fps"] is None and "10 to 30 fps" in manifest["warnings"][0]["text"]
    assert [
        (e["robot_type"], e["language_instruction"][1], e["observation/state"][1].tolist())
        for e in read_episodes(tmp_path / "out")
    ] == [(b"a", b"lift", [1, -1]), (b"b", b"drop", [-1, 1])]


@pytest.mark.parametrize(
    ("shape", "names", "expected"),
    [
        ([2], ["a", "b"], ["a", "b"]),
        ([2], [["a", "b"]], ["a", "b"]),
        ([2], {"motors": ["a", "b"]}, ["a", "b"]),
        ([2], {"b": 1, "a": 0}, ["a", "b"]),
        ([2], {"arm": ["a"], "hand": ["b"]}, ["a", "b"]),
        ([2], {"left": ["a"], "right": ["a"]}, ["left.a", "right.a"]),
        ([1, 2], [["arm"], ["x", "y"]], ["arm.x", "arm.y"]),
        ([2], ["state"], None),
        ([2], "state", None),
        ([2], {"motors": None}, None),
    ],
)
def test_names_are_read_in_every_form(tmp_path, shape, names, expected):
    edit_info(rows_only(tmp_path), {"observation.state": {"shape": shape, "names": names}})
    [steps], _ = read(tmp_path)
    assert (steps.names.get("observation/state"), steps.fps, steps.warnings) == (expected, FPS, [])


def write_codes(path, codes, pixel_format):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", "matroska") as container:
        stream = container.add_stream("ffv1", FPS)
        stream.height, stream.width, stream.pix_fmt = 34, 34, pixel_format
        for code in codes:
            frame = av.VideoFrame(34, 34, pixel_format)
            for plane, value in zip(frame.planes, [code, 2048, 2048], strict=False):
                plane.update(np.full(plane.buffer_size // 2, value, "<u2"))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


@pytest.mark.parametrize(
    ("pixel_format", "scale", "millimetres"),
    [
        ("gray12le", {"depth_min": 1, "depth_max": 8, "shift": 0}, [1000, 2000, 8000]),
        ("yuv420p12le", {"depth_min": 0, "depth_max": 7, "shift": 1}, [0, 1000, 7000]),
        ("gray12le", {"depth_min": 1, "depth_max": 4, "use_log": False}, [1000, 2000, 4000]),
        ("gray12le", {}, [10, 1999, 10000]),  # 3.51 * (13.5 / 3.51) ** (1 / 3) - 3.5
        ("gray16le", {}, [0, 1365, 4095]),
    ],
)
def test_depth_codes_become_millimetres(tmp_path, pixel_format, scale, millimetres):
    info = {"is_depth_map": True} | {f"video.{key}": value for key, value in scale.items()}
    edit_info(rows_only(tmp_path, version="v2.1"), {TOP: {"dtype": "video", "info": info}})
    write_codes(tmp_path / VIDEO["v2.1"], [0, 1365, 4095], pixel_format)
    [steps], _ = read(tmp_path)
    assert str(steps.fields["observation/top"]) == "uint16[34, 34, 1]"
    assert [np.unique(frame).item() for frame in decoded(steps)] == millimetres
    assert len(steps.warnings) == (not scale)


@pytest.mark.parametrize(("unit", "dtype", "factor"), [("mm", "u2", 1), ("m", "f4", 1000)])
def test_depth_tiffs_become_millimetres(tmp_path, unit, dtype, factor):
    depth, tiff = np.arange(0, 60000, 50).reshape(30, 40), io.BytesIO()
    Image.fromarray((depth / factor).astype(dtype)).save(tiff, "TIFF")
    cells = [{"bytes": tiff.getvalue(), "path": "frame.tiff"}] * 3
    info = {"is_depth_map": True, "depth_unit": unit}
    add_feature(rows_only(tmp_path / "raw"), TOP, cells, "image", info=info)
    convert(tmp_path / "raw", tmp_path / "out")
    stored = read_episodes(tmp_path / "out")[0]["observation/top"]
    assert stored.dtype == dtype
    np.testing.assert_allclose(stored[2, ..., 0], depth, 2e-7)


def test_declared_numbers_are_no_camera_unless_named_as_one(tmp_path):
    grid = np.random.default_rng(0).random((3, 32, 32), "f4")
    for key in ("observation.pad", "observation.depth"):
        add_feature(
            tmp_path if key.endswith("h") else rows_only(tmp_path), key, grid, shape=[32, 32]
        )
    [steps], _ = read(tmp_path)
    np.testing.assert_array_equal(steps.columns["observation/pad"], grid)
    assert steps.fields["observation/depth"].is_image and not steps.warnings
    [steps], _ = read(tmp_path, images={"pad": {"encoding": "png"}})
    assert steps.fields["observation/pad"].is_image


@pytest.mark.parametrize(
    ("keys", "observed", "acted"),
    [
        (["state", "actions", "action_is_pad", "actions_abs"], ["state"], ["actions"]),
        (
            ["joint_position", "actions", "action.base"],
            ["joint_position"],
            ["actions", "action.base"],
        ),
        (
            ["state.arm", "action_a", "action_b", "action_mask"],
            ["state.arm"],
            ["action_a", "action_b"],
        ),
        (["observation.state", "state", "observation.state_is_pad"], ["state"], []),
        (["observation.images.x", "observation.x"], ["x", "images.x"], []),
    ],
)
def test_features_find_their_roles_and_the_rest_are_listed(tmp_path, keys, observed, acted):
    raw = edit_rows(rows_only(tmp_path), lambda t: t.drop_columns(["observation.state", "action"]))
    edit_info(raw, {"observation.state": None, "action": None})
    for key in keys:
        add_feature(raw, key, np.zeros(3))
    [steps], _ = read(raw)
    assert [k[12:] for k in steps.fields if k.startswith("observation/")] == observed
    assert list(steps.action_fields) == acted
    assert len(steps.unused) == len(keys) - len(observed) - len(acted)


def test_a_bare_state_that_is_kept_stays_where_it_was(tmp_path):
    add_feature(write_lerobot(tmp_path, [2], "v3.0"), "state", np.zeros(2))
    [steps], _ = read(edit_info(tmp_path, {"observation.state": None}), keep="state")
    assert "state" in steps.fields and "observation/state" not in steps.fields


def test_an_odd_column_stops_the_build_only_if_it_is_stored(tmp_path):
    events = [[], [{"content": "stop"}], []]
    add_feature(rows_only(tmp_path), "language_events", pa.array(events), "language")
    add_feature(tmp_path, "observation.boxes", pa.array([[1], [], [1, 2]]))
    edit_info(tmp_path, {"force": {"dtype": "float32", "shape": [3]}})
    with pytest.raises(TrackwayError, match=r"different numbers.*--exclude observation\.boxes"):
        read(tmp_path)
    [steps], _ = read(tmp_path, exclude="boxes", keep="language_events")
    assert list(map(json.loads, steps.columns["language_events"])) == events
    assert steps.unused == ["force", "boxes"]


def test_everything_else_is_listed_as_not_stored(tmp_path):
    raw = edit_info(write_lerobot(tmp_path, [3], "v2.1"), {TOP: None, "action": None})
    edit_episodes(raw, lambda rows: [rows[0] | {"success": True}])
    (raw / "meta/modality.json").write_text("{}")
    assert read(raw)[0][0].unused == [
        "action",
        "`success` in meta/episodes.jsonl",
        "meta/modality.json",
        f"the videos of {TOP}",
    ]


def test_a_done_flag_within_an_episode_is_reported(tmp_path):
    [steps], _ = read(add_feature(rows_only(tmp_path), "next.done", np.bool([1, 0, 1]), "bool"))
    assert steps.terminated and "several takes" in steps.warnings[0]


@pytest.mark.parametrize(("name", "lengths", "is_backup"), [
    ("pick_old", [2, 3], True), ("pick copy 2", [2], True), ("pick_old", [3], False), ("pick_2", [2], False),
])  # fmt: skip
def test_a_backup_is_told_by_its_name_and_its_rows(tmp_path, name, lengths, is_backup):
    original = rows_only(tmp_path / "pick", [2])
    with LEROBOT.open(rows_only(tmp_path / name, lengths, "v2.1"), {}) as reader:
        assert reader.backup_of() == (original if is_backup else None)
    assert bool(read(tmp_path / name)[1]) == (name != "pick_2")


@both_versions
def test_every_damaged_file_is_named_with_its_cause(tmp_path, version):
    write_lerobot(tmp_path, [3], version)
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        sound = path.read_bytes()
        for content, cause in (
            (pointer, "LFS"),
            (sound[:20], "JSON|cut short"),
            (None, "missing|no episodes"),
        ):
            path.unlink() if content is None else path.write_bytes(content)
            with pytest.raises(TrackwayError, match=cause) as refusal:
                read(tmp_path)
            assert path.name in str(refusal.value) or "lists no episodes" in str(refusal.value)
            if path.name == "info.json":
                with pytest.raises(TrackwayError, match=rf"info\.json is .*({cause})"):
                    detect(Listing(tmp_path))
        path.write_bytes(sound)


@pytest.mark.parametrize(
    "values", [{"fps": "n/a"}, {"data_path": None}, {"features": {"x": {"shape": []}}}]
)
def test_a_wrong_value_in_the_info_is_named(tmp_path, values):
    with pytest.raises(TrackwayError, match=rf"meta/info\.json has no sound `{next(iter(values))}"):
        read(edit_info(rows_only(tmp_path), **values))


def test_whole_numbers_in_the_metadata_may_have_a_point_or_quotes(tmp_path):
    root = rows_only(tmp_path, [2], "v2.1")
    [clean], _ = read(root)
    edit_info(root, {"observation.state": {"shape": [2.0]}})
    tasks = root / "meta/tasks.jsonl"
    tasks.write_text(re.sub(r'(?<="task_index": )(\d+)', r'"\1"', text := tasks.read_text()))
    [steps], _ = read(root)
    assert tasks.read_text() != text and steps.fields == clean.fields
    assert steps.columns["language_instruction"] == clean.columns["language_instruction"]


def test_a_backup_is_left_out_unless_it_is_given_alone(tmp_path):
    rows_only(tmp_path / "raw/pick", [2])
    backup = rows_only(tmp_path / "raw/pick_old", [2, 3], "v2.1")
    manifest = convert(tmp_path / "raw", tmp_path / "out")
    assert [episode["file"] for episode in manifest["episodes"]] == ["pick"]
    assert "backup of pick" in manifest["sources"]["pick_old"]["warnings"][0]
    assert len(convert(backup, tmp_path / "alone")["episodes"]) == 2

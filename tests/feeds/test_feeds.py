"""The three feeds give the same sample for the same dataset, episode and step."""

import collections
import itertools

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import pipelines
import trackway
from pipelines import feeds
from pipelines.tensorflow_setup import import_tensorflow
from tests.support import assert_same, demo, make_dataset, run, smooth_frames
from tests.support.foreign import varied_rlds
from trackway import TrackwayError
from trackway.policies.augment import augment_batch
from trackway.trees import map_leaves
from train.common.device_feed import DeviceFeed

tf = import_tensorflow()
IDS = ("dataset_id", "episode_id", "step_id")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Two robots, with one of every kind of field transform."""
    root = tmp_path_factory.mktemp("feeds")

    def episode(length, seed, **more):
        turns = Rotation.random(length, rng=seed).as_quat()
        return demo(
            length, seed, action=3, final=seed % 2 == 0, terminal=seed % 3 == 0, turn=turns, **more
        )

    arm = [
        episode(n, seed, cam=smooth_frames(n, seed=seed))
        for seed, n in enumerate([1, 3, 10, 6, 7, 4, 9, 5])
    ]
    state = {"place": "state[0:2]", "yaw": {"key": "state[2]", "kind": "angle"}}
    action = {"move": "action[0:2]", "grip": {"key": "action[2]", "gripper": [1, -1]}}
    return {
        "datasets": {
            "arm": {
                "path": make_dataset(root / "arm", arm, val_fraction=0.3, shard_bytes=1),
                "state": state | {"turn": {"key": "turn", "kind": "quaternion"}},
                "action": action,
                "weight": 2,
            },
            "cart": {
                "path": make_dataset(root / "cart", [episode(12, seed) for seed in range(10)]),
                "state": state,
                "action": {"move": "action[1:3]"},
                "exclude": [3],
            },
        },
        "state": {"place": {}, "yaw": {"encoding": "sincos"}, "turn": {"encoding": "rot6d"}},
        "action": {"move": {"relative_to": "place"}, "grip": {}},
        "normalize": {"grip": "bounds"},
        "n_obs": 2,
        "n_action": 4,
        "scales": [1, 3],
        "transitions": True,
        "batch_size": 12,
    }


def take(dataset, count):
    return list(dataset.take(count).as_numpy_iterator())


def rows(batches):
    return [
        row for batch in batches for row in zip(*(batch[key].tolist() for key in IDS), strict=True)
    ]


def assert_rows_match_the_index(batch, indexed, tolerance=1e-4):
    for row, (dataset, episode, step) in enumerate(rows([batch])):
        expected = indexed.sample(indexed.names[dataset], episode, step)
        found = map_leaves(lambda leaf, row=row: np.asarray(leaf)[row : row + 1], batch)
        for part in [part for part in found.values() if isinstance(part, dict) and "image" in part]:
            name = next(name for name in found if found[name] is part)
            for camera, frames in part.pop("image").items():
                assert np.abs(np.float32(frames) - expected[name]["image"][camera]).max() <= 1
            del expected[name]["image"]
        if "language_instruction" in found:
            found["language_instruction"] = np.array(
                [found["language_instruction"][0].decode()], object
            )
        assert_same(found, expected, tolerance)


@pytest.mark.parametrize("more", [{}, {"images": {"cam": [300, 300]}, "augment": {"hue": 0.1}}])
def test_tf_data_and_plain_threads_give_the_batches_of_their_steps(config, more):
    data = trackway.load(config | more)
    count = 3 if more else 140
    expected = [data.batch(step, 1, 2) for step in range(5, 5 + count)]
    dataset = pipelines.feed(data, start_step=5, process_index=1, process_count=2)
    assert isinstance(dataset, tf.data.Dataset) and dataset.element_spec["action"].shape == (
        6,
        4,
        3,
    )
    assert_same(take(dataset, count), expected)
    assert_same(list(itertools.islice(data.batches(5, 1, 2), count)), expected)


def test_split_blocks_and_tensorflows_own_iterator_give_the_same(config, monkeypatch):
    monkeypatch.setattr(feeds, "_MOST_BATCHES_PER_CALL", 4)
    data = trackway.load(config)
    dataset = pipelines.feed(data, 3)
    expected = take(dataset.take(10), 10)
    assert_same(take(dataset, 10), expected)
    assert_same(take(dataset, 2), expected[:2])  # Each iterator starts afresh.
    assert_same(expected[9], data.batch(12))
    traced = tf.function(lambda given: next(iter(given)))(dataset)
    assert_same(tf.nest.map_structure(np.asarray, traced), expected[0])


@pytest.mark.parametrize("taken", [0, 4, 6])
def test_a_saved_feed_iterator_goes_on_from_its_step(config, monkeypatch, tmp_path, taken):
    monkeypatch.setattr(feeds, "_MOST_BATCHES_PER_CALL", 4)
    data = trackway.load(config)
    first, second, third, fourth = (pipelines.feed(data, 3).as_numpy_iterator() for _ in range(4))
    list(itertools.islice(first, taken))
    next(second)
    second.restore(first.save())
    path = tf.train.Checkpoint(feed=first).write(tmp_path / "saved")
    tf.train.Checkpoint(feed=third).read(path).assert_consumed()
    fourth.restore(third.save())
    expected = [data.batch(3 + taken + step) for step in range(6)]
    for iterator in (first, second, third, fourth):
        assert_same(list(itertools.islice(iterator, 6)), expected)


def test_an_error_inside_tf_data_comes_out_as_itself(config, monkeypatch):
    data = trackway.load(config)
    draw = data.mixer.draw
    monkeypatch.setattr(
        data.mixer, "draw", lambda step, size: draw(step, size) if step < 140 else 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        list(itertools.islice(feeds.batches(data), 200))


@pytest.mark.parametrize("names", [["arm", "cart"], ["arm"]])
def test_the_device_feed_gives_the_same_batches_inside_one_scan(config, names):
    data = trackway.load(
        config | {"datasets": {n: config["datasets"][n] for n in names}, "goal": {"horizon": 3}}
    )
    feed = DeviceFeed(data)

    def update(total, batch):
        return total + batch["reward"].sum(), batch

    for start in (0, 10**11):
        total, batches = feed.scan(update, 0.0, start, 20)
        expected = [data.batch(step) for step in range(start, start + 20)]
        assert_same(
            [jax.tree.map(lambda leaf, n=n: np.asarray(leaf)[n], batches) for n in range(20)],
            expected,
            1e-4,
        )
        assert total == pytest.approx(sum(batch["reward"].sum() for batch in expected), abs=1e-3)
    assert_same(feed.batch(3), data.batch(3), 1e-4)


@pytest.mark.parametrize(
    "choice",
    [{"fraction": 0.5}, {"min_length": 5}, {"filter": lambda episode: episode["_len"][0] > 4}],
    ids=lambda choice: next(iter(choice)),
)
def test_the_device_feed_draws_only_from_the_chosen_episodes(tmp_path, choice):
    folder = make_dataset(tmp_path / "d", [demo(steps, steps) for steps in (3, 4, 5, 6)])
    data = trackway.load({"datasets": {"d": {"path": folder, **choice}}, "batch_size": 36})
    batch = jax.device_get(DeviceFeed(data).batch(0))
    assert len(set(batch["episode_id"].tolist())) == 2
    assert_same(batch, data.batch(0), 1e-4)


@pytest.mark.long
@pytest.mark.parametrize(
    ("size", "augment", "tolerance"),
    [
        ([36, 48], {"scale_range": [0.75, 0.75]}, 0),
        ([20, 30], {"scale_range": [0.6, 0.9], "brightness": 0.2}, 2),
        ([20, 30], {"scale_range": [0.6, 0.9], "on_device": True}, 0),
    ],
)
def test_the_device_feed_gives_the_same_frames(config, size, augment, tolerance):
    goal = {"source": "mixed", "p_randomgoal": 0.5, "aligned": False}
    datasets = {name: {"path": dataset["path"]} for name, dataset in config["datasets"].items()}
    settings = {"state": ["state"], "n_obs": 2, "transitions": True, "batch_size": 12}
    settings |= {"images": {"cam": size}, "augment": augment, "goal": goal}
    data = trackway.load({"datasets": datasets} | settings)
    batch, expected = jax.device_get(DeviceFeed(data).batch(2)), data.batch(2)
    for part in ("observation", "next_observation", "goal"):
        frames, same = (own[part].pop("image")["cam"] for own in (batch, expected))
        assert frames.dtype == np.uint8 and same.any()
        np.testing.assert_allclose(frames.astype(int), same, atol=tolerance)
    assert_same(batch, expected, 1e-4)


@pytest.mark.parametrize(("convolves", "lengths"), [(False, [3]), (True, [1, 1, 1])])
def test_a_cpu_keeps_convolutions_out_of_the_compiled_loop(config, monkeypatch, convolves, lengths):
    def update(total, batch):
        state = batch["observation"]["state"].ravel()
        line = state[None, None]
        size = jax.lax.conv(line, line, [1], "VALID").sum() if convolves else state @ state
        return total + size, {"size": size}

    data = trackway.load(config)
    feed, called = DeviceFeed(data), []
    scan = feed._scan

    def counted(*arguments):
        called.append(len(arguments[-1]["key"]))
        program = scan.trace(*arguments).jaxpr
        outermost = {equation.primitive.name for equation in program.eqns}
        assert ("conv_general_dilated" in outermost) == convolves
        return scan(*arguments)

    counted.trace = scan.trace
    monkeypatch.setattr(feed, "_scan", counted)
    total, metrics = feed.scan(update, np.float32(0), 5, 3)
    sizes = [np.square(data.batch(step)["observation"]["state"]).sum() for step in (5, 6, 7)]
    np.testing.assert_allclose([total, *metrics["size"]], [sum(sizes), *sizes], rtol=1e-4)
    assert called == lengths


def test_the_device_feed_refuses_what_it_cannot_hold(config, tmp_path, monkeypatch):
    cameras = config | {"images": {"cam": [8, 8]}}
    with pytest.raises(TrackwayError, match="no `resize_with_pad`"):
        DeviceFeed(trackway.load(cameras | {"resize_with_pad": True}))
    monkeypatch.setattr("train.common.device_frames.memory_bytes", lambda: 1_000)
    with pytest.raises(TrackwayError, match=r"decoded frames take .* GB.*`indexed`"):
        DeviceFeed(trackway.load(cameras))
    folder = make_dataset(tmp_path / "d", [demo(9, clock=1e9 + np.arange(9.0))])
    with pytest.raises(TrackwayError, match="float32 cannot resolve how observation/clock varies"):
        DeviceFeed(trackway.load({"datasets": {"d": {"path": folder}}}))


@pytest.mark.long
def test_the_stream_feed_gives_the_same_samples_in_exact_shares(config):
    config = config | {"images": {"cam": [30, 40]}}
    indexed, stream = trackway.load(config), pipelines.open_data(config | {"feed": "stream"})
    assert stream.sizes == indexed.sizes
    batches = take(pipelines.feed(stream), 30)
    assert all(np.bincount(batch["dataset_id"]).tolist() == [8, 4] for batch in batches)
    for batch in batches[:4]:
        assert_rows_match_the_index(batch, indexed)
    assert len({row for row in rows(batches) if row[0] == 0}) == indexed.sizes["arm"]
    assert (
        rows(take(pipelines.feed(stream), 2))
        == rows(batches[:2])
        != rows(take(pipelines.feed(stream, 9), 2))
    )

    def validated(data):
        return sorted(
            row
            for n in range(2)
            for b in data.validation("arm", n, 2)
            for row, ok in zip(rows([b]), b["valid"], strict=True)
            if ok
        )

    assert validated(stream) == validated(indexed) != []


def test_the_stream_feed_reads_every_encoding_through_gfile(tmp_path, caplog):
    folder, _ = varied_rlds(tmp_path)
    tf.io.gfile.makedirs(
        "ram://bucket/foreign"
    )  # TensorFlow's own file system, out of Python's reach.
    for path in folder.iterdir():
        tf.io.gfile.copy(str(path), f"ram://bucket/foreign/{path.name}", overwrite=True)
    config = {"images": {"front": [20, 20], "side": [48, 64]}, "language": True, "batch_size": 18}
    data = trackway.load({"datasets": {"d": {"path": "ram://bucket/foreign"}}, **config})
    assert "Falling back to the `stream` feed" in caplog.text
    assert_rows_match_the_index(
        take(pipelines.feed(data), 1)[0],
        trackway.load({"datasets": {"d": {"path": folder}}, **config}),
    )


@pytest.mark.long
def test_stream_goals_and_augmentation(config):
    augment = {"scale_range": [0.5, 1], "brightness": 0.2, "hue": 0.1}
    config = config | {
        "feed": "stream",
        "goal": {"horizon": 2},
        "images": {"cam": [16, 16]},
        "batch_size": 60,
    }
    host, deferred = (
        take(pipelines.feed(trackway.load(config | {"augment": augment | {"on_device": flag}})), 1)[
            0
        ]
        for flag in (False, True)
    )
    assert {1, 2} <= set(host["goal"]["step_id"] - host["step_id"]) <= {0, 1, 2}
    frames = host["observation"]["image"]["cam"][host["dataset_id"] == 0]
    starts = frames[host["step_id"][host["dataset_id"] == 0] == 0]
    assert (
        len(np.unique(frames, axis=0)) == 40
        and len(starts)
        and (starts[:, 0] == starts[:, 1]).all()
    )
    device = augment_batch(deferred, config["images"])["observation"]["image"]["cam"][
        host["dataset_id"] == 0
    ]
    assert np.abs(device - frames).max() <= 1


@pytest.mark.long
@pytest.mark.parametrize("shard_bytes", [None, 1], ids=["one shard", "many shards"])
def test_stream_processes_get_disjoint_samples(tmp_path, shard_bytes):
    folder = make_dataset(
        tmp_path / "d", [demo(6, seed) for seed in range(12)], shard_bytes=shard_bytes
    )
    data = pipelines.open_data(
        {"datasets": {"d": {"path": folder}}, "feed": "stream", "batch_size": 36}
    )
    seen = [set(rows(take(pipelines.feed(data, 0, number, 3), 20))) for number in range(3)]
    assert [len(own) for own in seen] == [24] * 3 and len(set().union(*seen)) == 72


def test_the_shuffle_buffer_keeps_to_its_byte_budget(tmp_path):
    folder = make_dataset(tmp_path / "d", [demo(500, state=1000)])
    config = {"datasets": {"d": {"path": folder}}, "feed": "stream", "batch_size": 20}
    furthest = [
        take(pipelines.feed(trackway.load(config | {"shuffle_bytes": n})), 1)[0]["step_id"].max()
        for n in (120_000, 1 << 30)
    ]
    assert 20 < furthest[0] < 20 + 30 and furthest[1] > 250  # A sample takes over 4,000 bytes.


def test_tensorflow_filters_and_transforms_see_dlimps_layout(tmp_path):
    episodes = [demo(4, seed, final=True, cam=smooth_frames(4)) for seed in range(4)]

    def transform(trajectory):
        trajectory["action"] = trajectory["action"] * 2
        return tf.nest.map_structure(lambda column: column[1:], trajectory)

    dataset = {
        "path": make_dataset(tmp_path / "d", episodes),
        "transform": transform,
        "filter": lambda t: t["_traj_index"][0] > 1,
    }
    config = {"datasets": {"d": dataset}, "images": {"cam": [8, 8]}, "batch_size": 6}
    stream = pipelines.open_data(config | {"feed": "stream"})
    first = take(stream.episodes("d"), 1)[0]
    assert (first["_frame_index"].tolist(), first["_len"].tolist()) == ([1, 2, 3, 4], [5] * 4)
    assert first["traj_metadata"]["episode_metadata"]["episode_id"].tolist() == [2] * 4
    assert first["observation"]["cam"][0].startswith(b"\xff\xd8")
    assert_rows_match_the_index(take(pipelines.feed(stream), 1)[0], trackway.load(config))
    dataset["transform"] = lambda trajectory: (
        trajectory | {"action": np.cumsum(trajectory["action"])}
    )
    with pytest.raises(TrackwayError, match="Use TensorFlow operations"):
        pipelines.open_data(config | {"feed": "stream"})


@pytest.mark.long
def test_the_stream_feed_runs_on_a_tf_data_service(config):
    service = tf.data.experimental.service
    dispatcher = service.DispatchServer(service.DispatcherConfig(port=0))
    address = dispatcher.target.split("://")[1]
    assert address.startswith("localhost:")
    workers = [
        service.WorkerServer(service.WorkerConfig(address, worker_address="localhost:%port%"))
        for _ in range(2)
    ]
    try:
        config = config | {"images": {"cam": [16, 16]}}
        batches = take(
            pipelines.feed(trackway.load(config | {"feed": "stream"}), service=dispatcher.target),
            40,
        )
        assert [worker._num_tasks() for worker in workers] == [1, 1]
    finally:
        for server in (*workers, dispatcher):
            server.stop()
    assert collections.Counter(row[0] for row in rows(batches)) == {0: 320, 1: 160}
    assert (
        len({tuple(rows([batch])) for batch in batches}) == 40
    )  # The workers do not repeat each other.
    assert_rows_match_the_index(batches[0], trackway.load(config))
    with pytest.raises(TrackwayError, match="cannot run Python"):
        pipelines.feed(trackway.load(config), service=dispatcher.target)


@pytest.mark.parametrize("order", ["tensorflow, jax", "jax, tensorflow"])
@pytest.mark.long
def test_tensorflow_claims_no_gpu(config, order):
    """TensorFlow is shown a GPU that does not exist, so that this can fail on any machine."""
    code = f"""
import {order}, pipelines, trackway
from tensorflow.python.eager import context
state = context.context()
state._initialize_physical_devices()
gpu = context.PhysicalDevice("/physical_device:GPU:0", "GPU")
state._physical_devices.append(gpu)
state._visible_device_list.append(gpu)
assert tensorflow.config.get_visible_devices("GPU")
next(iter(pipelines.feed(trackway.load({config!r}))))
print(tensorflow.config.get_visible_devices("GPU"), float(jax.numpy.ones(2).sum()))
"""
    assert run("python", "-c", code).stdout.strip() == "[] 2.0"


@pytest.mark.long
def test_transforms_keep_endings_and_a_filter_starves_no_stream_process(tmp_path):
    episodes = [demo(4, seed, final=True, terminal=True) for seed in range(8)]
    dataset = {
        "path": make_dataset(tmp_path / "d", episodes, shard_bytes=1),
        "exclude": [1, 3, 5, 7],
    }
    dataset["transform"] = lambda t: {key: t[key] for key in ("observation", "action", "reward")}
    config = {"datasets": {"d": dataset}, "transitions": True, "batch_size": 32}
    [streamed] = take(pipelines.feed(trackway.load(config | {"feed": "stream"}), 0, 1, 2), 1)
    for batch in (streamed, trackway.load(config).batch(0)):
        assert batch["terminated"].any() and (batch["terminated"] == (batch["step_id"] == 3)).all()
    dataset["transform"] = lambda t: t | {"observation": {"state": t["observation"]["state"][1:]}}
    with pytest.raises(TrackwayError, match="Slice every entry alike"):
        pipelines.open_data(config | {"feed": "stream"})

"""The record scanner against TensorFlow's own writer and parser, and against damage."""

import contextlib
import io
import json

import numpy as np
import pytest

from pipelines.tensorflow_setup import import_tensorflow
from tests.support.commands import inspect
from trackway import TrackwayError
from trackway.data.storage import examples, records
from trackway.data.storage.indexer import ShardIndexer
from trackway.data.storage.schema import TEXT, Field, Schema
from trackway.data.storage.shards import StoredSplit

tf = import_tensorflow()


def random_episode(rng, schema):
    length, columns = int(rng.choice([1, 2, 7, 130])), {}
    for key, field in schema.steps.items():
        shape = (length, *field.shape)
        if field == TEXT:
            columns[key] = [
                rng.bytes(int(rng.choice([0, 3, 127, 128, 300]))) for _ in range(length)
            ]
        elif "float" in field.dtype:
            columns[key] = rng.normal(size=shape).astype(field.dtype)
        else:  # Every varint length, and sometimes one byte throughout.
            values = rng.integers(-(2**63), 2**63, shape) >> rng.integers(0, 64, shape)
            columns[key] = (values % 2 if rng.random() < 0.3 else values).astype(field.dtype)
    return columns


def random_schema(rng):
    fields = {"text": TEXT}
    for number in range(rng.integers(1, 6)):
        dtype = str(rng.choice(["float32", "float64", "int64", "uint64", "int8", "uint8", "bool"]))
        shape = tuple(rng.integers(1, 7, rng.integers(0, 3)).tolist())
        fields[f"observation/é{number}"] = Field.tensor(shape, dtype)
    return Schema(fields, {})


def tensorflow_record(schema, columns):
    example = tf.train.Example()
    for key, field in schema.steps.items():
        feature, values = example.features.feature[f"steps/{key}"], columns[key]
        if field == TEXT or field.encoding == "bytes":
            feature.bytes_list.value.extend(v if field == TEXT else v.tobytes() for v in values)
        elif field.dtype == "float32":
            feature.float_list.value.extend(values.ravel())
        else:
            feature.int64_list.value.extend(values.astype(np.int64).ravel().tolist())
    return example.SerializeToString()


def write_metadata(folder, schema, episodes):
    from google.protobuf import json_format

    from pipelines.conversion.publish import tfds_features

    (folder / "features.json").write_text(
        json_format.MessageToJson(tfds_features(schema).to_proto())
    )
    info = {
        "name": "x",
        "version": "1.0.0",
        "splits": [{"name": "train", "shardLengths": [episodes]}],
    }
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return folder / "x-train.tfrecord-00000-of-00001"


@pytest.mark.parametrize("seed", range(25))
def test_what_tensorflow_writes_is_read_at_any_step(tmp_path, seed):
    rng = np.random.default_rng(seed)
    schema = random_schema(rng)
    episodes = [random_episode(rng, schema) for _ in range(4)]
    with tf.io.TFRecordWriter(str(write_metadata(tmp_path, schema, 4))) as writer:
        for columns in episodes:
            writer.write(tensorflow_record(schema, columns))
    stored = StoredSplit(tmp_path, "train")
    chosen = rng.integers(0, 4, 30)
    steps = rng.integers(0, stored.lengths[chosen][:, None], (30, 5))
    for key, field in schema.steps.items():
        if field == TEXT:
            found = [string.tobytes() for string in stored.strings(key, chosen, steps[:, 0])]
            assert found == [episodes[e][key][t] for e, t in zip(chosen, steps[:, 0], strict=True)]
        else:
            expected = [
                episodes[e][key][t].reshape(5, -1) for e, t in zip(chosen, steps, strict=True)
            ]
            np.testing.assert_array_equal(stored.numbers(key, chosen, steps), expected)
            np.testing.assert_array_equal(stored.column(key, 2), episodes[2][key])


@pytest.mark.parametrize("seed", range(25))
def test_what_we_write_is_what_tensorflow_would(tmp_path, seed):
    rng = np.random.default_rng(seed)
    schema = random_schema(rng)
    columns = random_episode(rng, schema)
    with (tmp_path / "shard").open("wb") as file:
        named = {f"steps/{key}": (field, columns[key]) for key, field in schema.steps.items()}
        records.write_record(file, examples.encode_example(named))
    [record] = tf.data.TFRecordDataset(str(tmp_path / "shard")).as_numpy_iterator()
    assert tf.train.Example.FromString(record) == tf.train.Example.FromString(
        tensorflow_record(schema, columns)
    )


def damage(rng, data):
    at, kind = int(rng.integers(len(data))), rng.integers(4)
    if kind == 0:
        return data[:at] + bytes([data[at] ^ 1 << int(rng.integers(8))]) + data[at + 1 :]
    if kind == 1:
        return data[:at]
    return (
        data[:at]
        + (rng.bytes(3) if kind == 2 else b"\xff" * 11)
        + data[at + int(rng.integers(3)) :]
    )


def test_any_damage_to_a_shard_is_a_clear_error(tmp_path):
    rng, file, path = np.random.default_rng(0), io.BytesIO(), tmp_path / "shard"
    path.touch()
    originals = [rng.bytes(size) for size in (0, 40, 200)]
    for record in originals:
        records.write_record(file, record)
    for _ in range(3000):
        damaged, found = io.BytesIO(damage(rng, file.getvalue())), []
        try:
            for bounds in list(records.find_records(damaged, path)):
                found.append(records.read_record(damaged, path, *bounds)[0])
        except TrackwayError as error:
            assert "shard is damaged" in str(error)
        else:  # A cut between records, which the count in dataset_info.json exposes.
            assert len(found) < 3 or damaged.getvalue() == file.getvalue()
        assert found == originals[: len(found)]


def test_a_damaged_record_with_a_sound_checksum_is_refused_or_read_as_protobuf_reads_it():
    rng, outcomes = np.random.default_rng(1), []
    for _ in range(150):
        schema = random_schema(rng)
        original = tensorflow_record(
            schema, {k: v[:3] for k, v in random_episode(rng, schema).items()}
        )
        for _ in range(30):
            record = damage(rng, original)
            outcomes.append(False)
            with contextlib.suppress(examples.MalformedRecord):
                ShardIndexer(schema).add(record, 0, 0, 0)
                outcomes[-1] = True
            if outcomes[-1]:
                spans, parsed = (
                    examples.locate_lists(record),
                    tf.train.Example.FromString(record).features.feature,
                )
                for key, field in schema.steps.items():
                    ours, theirs = (
                        examples.decode_column(record, spans[f"steps/{key}"], field),
                        parsed[f"steps/{key}"],
                    )
                    if field == TEXT:
                        assert ours == list(theirs.bytes_list.value)
                    elif field.encoding == "bytes":
                        assert ours.tobytes() == b"".join(theirs.bytes_list.value)
                    else:
                        values = np.array(theirs.float_list.value or theirs.int64_list.value)
                        np.testing.assert_array_equal(ours.ravel(), values.astype(field.dtype))
    assert 0.05 < np.mean(outcomes) < 0.95


def test_shards_that_cannot_be_indexed_fall_back_to_the_stream_feed(tmp_path, caplog):
    import pipelines
    import trackway

    def nested(number, payload):
        return examples.field_header(number, len(payload)) + payload

    # Valid protobuf that TFDS never writes: floats one by one, and not packed.
    floats = b"".join(b"\x0d" + np.float32(value).tobytes() for value in (1, 2, 3))
    record = nested(
        1, nested(1, nested(1, b"steps/observation/state") + nested(2, nested(2, floats)))
    )
    with write_metadata(tmp_path, Schema({"observation/state": Field((), "float32")}, {}), 1).open(
        "wb"
    ) as file:
        records.write_record(file, record)
    data = trackway.load(
        {"datasets": {"x": {"path": tmp_path}}, "normalize": "none", "batch_size": 30}
    )
    assert "Falling back to the `stream` feed" in caplog.text and "x-train.tfrecord" in caplog.text
    with pytest.raises(TrackwayError, match=r"pipelines\.feed"):
        data.batch(0)
    batch = next(pipelines.feed(data).as_numpy_iterator())
    np.testing.assert_array_equal(batch["observation"]["state"].ravel(), batch["step_id"] + 1)
    assert [(own["kind"], own["episodes"]) for own in inspect(tmp_path)["findings"]] == [
        ("unreadable", [0])
    ]

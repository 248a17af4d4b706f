"""Joins the receipts into the index, statistics, manifest and TFDS metadata."""

import dataclasses
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from google.protobuf import json_format

from pipelines.conversion import agreement, timing
from pipelines.conversion.fault import Fault
from pipelines.conversion.repeats import repeats
from pipelines.conversion.work import SHARD_TEMPLATE, Plan, Receipt, Receipts, dataset_name
from trackway.buckets import is_remote
from trackway.config import to_json_data
from trackway.data.stats.statistics import STATISTICS_FILE, STATISTICS_VERSION, Accumulator
from trackway.data.storage.index import index_name, write_index
from trackway.data.storage.indexer import ShardIndexer
from trackway.data.storage.manifest import id_ranges, train_lengths
from trackway.data.storage.scan import scan_shard
from trackway.data.storage.schema import (
    DATASET_VERSION,
    FEATURES_FILE,
    INFO_FILE,
    MANIFEST_FILE,
    MANIFEST_VERSION,
    TEXT,
    Field,
    Schema,
)
from trackway.data.storage.stores import default_store
from trackway.errors import TrackwayError
from trackway.files import AnyPath, fingerprint, read_json, write_json
from trackway.trees import nest

log = logging.getLogger("trackway.convert")

DESCRIPTION = "RLDS episodes converted by Trackway. manifest.json lists their sources and settings."


def publish(work: Receipts, plan: Plan, flags: Mapping[str, int] | None = None) -> dict[str, Any]:
    """Return the manifest. TFDS opens a folder by `dataset_info.json`, so that comes last."""
    receipts = work.read_receipts([task.number for task in plan.tasks])
    manifest: dict[str, Any] = {"build_flags": dict(flags)} if flags else {}
    manifest |= _manifest(plan, receipts)
    if not manifest["episodes"]:
        raise TrackwayError(
            f"Every episode was rejected. The first: {Fault(**manifest['rejected'][0])}"
        )
    schema, splits, fingerprints = plan.contents.schema, [], {}
    for split in manifest["splits"]:
        stamps = {n: r.shards[split] for n, r in receipts.items() if split in r.shards}
        parts = ((stamps[n], _shard_index(work, n, receipts[n], split, schema)) for n in stamps)
        fingerprints[split] = write_index(work.out / index_name(split), schema, parts)
        splits.append((split, list(stamps.values())))

    statistics = Accumulator()
    for number in receipts:
        statistics.merge(work.read_arrays(number, "statistics/"))
    content = {"fingerprint": fingerprints.get("train"), "fields": statistics.result()}
    content["checksum"] = fingerprint(content["fields"])
    write_json(work.out / STATISTICS_FILE, content, STATISTICS_VERSION)
    write_json(work.out / MANIFEST_FILE, manifest, MANIFEST_VERSION)

    # Sorted, since protobuf orders its maps differently in each process.
    features = json_format.MessageToJson(tfds_features(schema).to_proto(), sort_keys=True)
    write_json(work.out / FEATURES_FILE, json.loads(features))
    info = tfds.core.DatasetInfo(
        builder=tfds.core.DatasetIdentity(
            name=dataset_name(plan.format),
            version=tfds.core.Version(DATASET_VERSION),
            data_dir=".",
            module_name=__name__,
        ),
        description=DESCRIPTION,
    )
    info.set_file_format("tfrecord")
    for split, shards in splits:
        info.as_proto.splits.add(
            name=split,
            shard_lengths=[shard.episodes for shard in shards],
            num_bytes=sum(shard.size for shard in shards),
            filepath_template=SHARD_TEMPLATE,
        )
    write_json(work.out / INFO_FILE, json.loads(info.as_json))
    return manifest


def _shard_index(
    work: Receipts, number: int, receipt: Receipt, split: str, schema: Schema
) -> dict[str, np.ndarray]:
    """A receipt from format 1 has no checksums of blocks, so its shard is read once for them."""
    prefix = f"index/{split}/"
    if "blocks" in (arrays := work.read_arrays(number, prefix)):
        return arrays
    stamp, indexer = receipt.shards[split], ShardIndexer(schema)
    log.info("Reading %s once, to index it in the current format.", stamp.name)
    for _ in scan_shard(work.out, default_store(work.out), stamp, indexer, 0):
        pass
    arrays, earlier = indexer.arrays(), work.read_arrays(number, "")
    del earlier["header"]
    work.write_receipt(number, receipt, earlier | {prefix + n: a for n, a in arrays.items()})
    return arrays


def link_version(out: AnyPath) -> None:
    """Let `tfds.load` find the dataset by its folder's name: it looks in a version folder below.

    That folder repeats the metadata, and reaches the shards by `..`, which a bucket does not know.
    """
    if tfds.core.Version.is_valid(out.name):
        return
    if is_remote(out):
        log.info(
            "For `tfds.load` to find a dataset in a bucket, convert into %s.", out / DATASET_VERSION
        )
        return
    if not re.fullmatch(r"[a-z][a-z0-9_]*", out.name):
        log.info("For `tfds.load` to find %s, name it in lower case, with underscores.", out.name)
    info = read_json(out / INFO_FILE)
    for split in info["splits"]:
        split["filepathTemplate"] = f"../{split['filepathTemplate']}"
    (out / DATASET_VERSION).mkdir(exist_ok=True)
    write_json(out / DATASET_VERSION / FEATURES_FILE, read_json(out / FEATURES_FILE))
    write_json(out / DATASET_VERSION / INFO_FILE, info)


def tfds_features(schema: Schema) -> Any:
    steps = nest({key: _feature(field) for key, field in schema.steps.items()})
    episode = nest({key: _feature(field) for key, field in schema.episode.items()})
    return tfds.features.FeaturesDict({"steps": tfds.features.Dataset(steps), **episode})


def _feature(field: Field) -> Any:
    if field == TEXT:
        return tfds.features.Text()
    dtype = np.dtype(field.dtype).type
    if field.is_image:
        shape = tuple(None if size == -1 else size for size in field.shape)
        return tfds.features.Image(shape=shape, dtype=dtype, encoding_format=field.encoding)
    return tfds.features.Tensor(shape=field.shape, dtype=dtype, encoding=field.encoding)


def _manifest(plan: Plan, receipts: Mapping[int, Receipt]) -> dict[str, Any]:
    written = {entry.id: entry for receipt in receipts.values() for entry in receipt.written}
    # A later task's verdict replaces an earlier one's.
    faults = {number: f for receipt in receipts.values() for number, f in receipt.rejected.items()}
    rejected = [file.fault for file in plan.sources.values() if file.fault]
    episodes: list[dict[str, Any]] = []
    splits: dict[str, dict[str, int]] = {}
    for planned in plan.episodes:
        if (entry := written.get(planned.id)) is None:
            rejected.append(faults[planned.id])
            continue
        episodes.append(
            {
                "episode_id": planned.id,
                "file": planned.file,
                "episode": planned.name,
                "split": planned.split,
                "steps": entry.steps,
                "has_filler": entry.has_filler,
                "terminated": entry.terminated,
            }
        )
        totals = splits.setdefault(planned.split, {"episodes": 0, "steps": 0})
        totals["episodes"] += 1
        totals["steps"] += entry.steps
    # One step has no interval, so such an episode says nothing by having no rate.
    rates = {n: entry.fps for n, entry in sorted(written.items()) if entry.fps or entry.steps > 1}
    fps, warned = timing.dataset_rate(plan.settings.fps, rates, plan.contents.predates_timing)
    for number, entry in sorted(written.items()):
        for text in dict.fromkeys(entry.warnings):
            warned.setdefault(text, []).append(number)
    warned = repeats(plan.episodes, written) | agreement.disagreements(written) | warned
    return {
        "format": plan.format,
        "reader": plan.reader,
        "settings": to_json_data(plan.settings),
        "action_fields": plan.contents.action_fields,
        "delta_fields": plan.contents.delta_fields,
        "unused_fields": agreement.all_unused(plan.contents.unused_fields, written),
        "fps": fps,
        "names": plan.contents.names or {},
        "counts": {
            "read": len(episodes) + len(rejected),
            "written": len(episodes),
            "rejected": len(rejected),
        },
        "splits": dict(sorted(splits.items())),
        # A loader reads from the start and stops early, so what grows with the data comes last.
        "id_ranges": id_ranges(episode["episode_id"] for episode in episodes),
        "train_lengths": train_lengths(episodes),
        "sources": {n: {"stamp": f.stamp, "warnings": f.warnings} for n, f in plan.sources.items()},
        "rejected": [dataclasses.asdict(fault) for fault in rejected],
        "warnings": [{"text": text, "episodes": ids} for text, ids in warned.items()],
        "episodes": episodes,
    }

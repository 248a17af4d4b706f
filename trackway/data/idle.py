"""Settings of a loader config that would do nothing, because of what its other settings are."""

from collections.abc import Iterator

from trackway.buckets import is_remote
from trackway.config import changed_settings, type_hints
from trackway.data.config import DataConfig, GoalConfig
from trackway.data.storage.bucket import is_bucket


def idle_settings(config: DataConfig, has_store: bool = False) -> dict[str, str]:
    """Each one's dotted key, and why, in words that follow "does nothing"."""
    changed = set(changed_settings(config))
    changed |= {f"goal.{key}" for key in changed_settings(config.goal or GoalConfig())}
    for name, dataset in config.datasets.items():
        changed |= {f"datasets.{name}.{key}" for key in changed_settings(dataset)}
    if isinstance(config.normalize, dict):
        changed |= {f"normalize.{key}" for key in config.normalize}
    return {key: reason for key, reason in _without_effect(config, has_store) if key in changed}


def _without_effect(config: DataConfig, has_store: bool) -> Iterator[tuple[str, str]]:
    if not config.images:
        keys = ["augment", "image_cache_bytes", "resize", "reduced_decoding", "goal.aligned"]
        keys += [
            f"datasets.{n}.{key}" for n in config.datasets for key in ("images", "depth_units")
        ]
        yield from ((key, "without `images`") for key in keys)
    if not config.transitions:
        yield from ((key, "without `transitions`") for key in ("n_step", "discount"))
    if not config.scales:
        modes = config.normalize if isinstance(config.normalize, dict) else ()
        keys = ["delta_fields", *(f"normalize.{k}" for k in modes if k.split("/")[0] == "delta")]
        yield from ((key, "without `scales`") for key in keys)
    if goal := config.goal:
        # A user's sampler gets the shared settings too, but is written for those of its own class.
        declared = GoalConfig if type(goal) is GoalConfig else type(goal).__bases__[0]
        if goal.source in ("final", "recorded") or "horizon" not in type_hints(declared):
            yield "goal.horizon", f"with {goal.source} goals"
        if not (goal.is_relabelled and goal.images):
            yield "goal.aligned", "without goal images"
    for name, dataset in config.datasets.items():
        if not (config.language or dataset.require_language):
            yield f"datasets.{name}.language", "without `language`"
        if not (dataset.filter or dataset.transform):
            yield f"datasets.{name}.cache_key", "without a `filter` or a `transform`"
    paths = [dataset.path for dataset in config.datasets.values() if dataset.weight]
    if config.feed == "stream":
        keys = ["image_cache_bytes", "order", "disk_cache_bytes"]
        keys += [f"datasets.{name}.index" for name in config.datasets]
        yield from ((key, "on the `stream` feed") for key in keys)
        return
    if has_store or not any(map(is_bucket, paths)):
        yield "disk_cache_bytes", "with `open_store`" if has_store else "without a bucket"
    if not (config.order == "runs" or has_store or any(map(is_remote, paths))):
        yield "shuffle_bytes", "in the `global` order on a local disk"

"""Settings of a loader config that would do nothing, because of what its other settings are."""

from collections.abc import Iterator

from trackway.buckets import is_remote
from trackway.config import changed_settings, type_hints
from trackway.data.config import DataConfig, GoalConfig
from trackway.data.storage.bucket import is_bucket


def idle_settings(config: DataConfig, has_store: bool = False) -> dict[str, str]:
    """Each one's dotted key, and why, in words that follow "does nothing"."""
    changed = set(changed_settings(config))
    for part, goal in (("goal", config.goal), ("value_goal", config.value_goal)):
        changed |= {f"{part}.{key}" for key in changed_settings(goal or GoalConfig())}
    for name, dataset in config.datasets.items():
        changed |= {f"datasets.{name}.{key}" for key in changed_settings(dataset)}
    if isinstance(config.normalize, dict):
        changed |= {f"normalize.{key}" for key in config.normalize}
    return {key: reason for key, reason in _without_effect(config, has_store) if key in changed}


def _has_horizon(goal: GoalConfig) -> bool:
    # A user's sampler gets the shared settings too, but is written for those of its own class.
    declared = GoalConfig if type(goal) is GoalConfig else type(goal).__bases__[0]
    return goal.source not in ("final", "recorded") and "horizon" in type_hints(declared)


def _without_effect(config: DataConfig, has_store: bool) -> Iterator[tuple[str, str]]:
    if not config.images:
        keys = ["augment", "image_cache_bytes", "resize", "reduced_decoding", "goal.aligned"]
        keys += ["resize_with_pad"]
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
    for part, goal in (("goal", config.goal), ("value_goal", config.value_goal)):
        if goal and not _has_horizon(goal):
            yield f"{part}.horizon", f"with {goal.source} goals"
    for key in ("fields", "images", "aligned"):
        yield f"value_goal.{key}", "for a value goal, which has the state fields of `goal` alone"
    if (goal := config.goal) and not (goal.is_relabelled and goal.images):
        yield "goal.aligned", "without goal images"
    if config.layout != "octo":
        yield "keep_image_prob", "without the `octo` layout"
    elif not (config.images and goal and goal.is_relabelled and goal.images):
        yield "keep_image_prob", "without goal images"
    for name, dataset in config.datasets.items():
        if not (config.has_instructions or dataset.require_language):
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

"""The loader's settings. docs/loader-settings.md describes each one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from pydantic import Field as Limits

from trackway.config import Config, as_list, to_json_data
from trackway.errors import TrackwayError
from trackway.registry import GOAL_SAMPLERS

Mode = Literal[
    "none",
    "gaussian",
    "median",
    "bounds",
    "bounds_5std",
    "quantile",
    "bounds_q99",
    "quantile_unclipped",
]
Rotation = Literal["euler", "quaternion", "quaternion_wxyz", "axis_angle", "rot6d"]
Kind = Literal["vector", "angle", Rotation]
Encoding = Literal["sincos", Rotation]
Feed = Literal["indexed", "device", "stream"]
Order = Literal["global", "runs"]
Resize = Literal["bilinear", "area"]
BatchLayout = Literal["octo", "openpi"]
Op = Literal["clip", "invert", "euler", "latch", "binarize", "reached"]


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError(f"{list(pair)} runs backwards. Give [low, high].")
    return pair


_Share = Annotated[float, Limits(gt=0, le=1)]
ScaleRange = Annotated[tuple[_Share, _Share], AfterValidator(_ascending)]
RatioRange = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_ascending)]
FactorRange = Annotated[tuple[NonNegativeFloat, NonNegativeFloat], AfterValidator(_ascending)]


def spelt_out(source: Any) -> Any:
    """A key, a list to join and a constant may each stand alone."""
    for form, name in ((str, "key"), (list, "join"), (int | float, "constant")):
        if isinstance(source, form):
            return {name: source}
    return source


AnySource = Annotated["Source", BeforeValidator(spelt_out)]


@dataclass(frozen=True)
class Source(Config):
    """Where one dataset keeps a declared field, and what the stored numbers mean."""

    key: str = ""  # a stored field, optionally with columns: "state[0:3]", "action[6,13]"
    kind: Kind = "vector"
    degrees: bool = False
    gripper: tuple[float, float] | None = None  # stored (open, closed), which become 0 and 1
    join: tuple[AnySource, ...] = ()  # in place of `key`: these, side by side
    constant: float | None = None  # in place of `key`: one column of this
    ops: tuple[Op, ...] = ()  # in order. `kind`, `degrees` and `gripper` describe their result.
    increment: bool | None = None  # of an action: it is the change over its one step

    @property
    def is_increment(self) -> bool:
        """A difference that was `reached` is one, unless it is said not to be."""
        if self.increment is not None:
            return self.increment
        parts_are = all(part.is_increment or part.constant == 0 for part in self.join)
        return "reached" in self.ops or (self.uses("reached") and parts_are)

    @property
    def is_derived(self) -> bool:
        return bool(self.ops or not self.key)

    def uses(self, op: Op) -> bool:
        return op in self.ops or any(part.uses(op) for part in self.join)

    def __post_init__(self) -> None:
        if bool(self.key) + bool(self.join) + (self.constant is not None) != 1:
            raise TrackwayError("A field needs exactly one of `key`, `join` and `constant`.")
        if any(part.kind != "vector" or part.gripper or part.increment for part in self.join):
            raise TrackwayError(
                "A part of a `join` takes no `kind`, `gripper` or `increment`. "
                "Declare it as a field of its own."
            )
        if self.gripper and self.increment:
            raise TrackwayError("`gripper` is for a position, so it cannot be an `increment`.")
        if self.gripper and (self.kind != "vector" or self.gripper[0] == self.gripper[1]):
            raise TrackwayError("`gripper` needs two different values, and no `kind`.")
        if self.degrees and self.kind not in ("angle", "euler"):
            raise TrackwayError("`degrees` needs the kind 'angle' or 'euler'.")


def _as_computed(source: Source) -> dict[str, Any]:
    """`increment` changes no step's value, and so no fingerprint."""
    settings = {key: value for key, value in to_json_data(source).items() if key != "increment"}
    return settings | {"join": [_as_computed(part) for part in source.join]}


@dataclass(frozen=True)
class TextSource(Config):
    """An instruction that is no stored text."""

    codes: str | None = None  # a stored row of integers: UTF-8 bytes, padded with zeros
    constant: str | None = None  # the same text at every step

    def __post_init__(self) -> None:
        if (self.codes is None) == (self.constant is None):
            raise TrackwayError("`language` needs exactly one of `codes` and `constant`.")


@dataclass(frozen=True)
class StatisticsSource(Config):
    """Saved statistics, and which dataset's to take where they are those of several."""

    path: str
    dataset: str | None = None


@dataclass(frozen=True)
class FieldConfig(Config):
    """How the model sees a field, whichever dataset it comes from."""

    encoding: Encoding | None = None
    relative_to: str | None = None  # the state field to subtract
    # A state angle: this (x, y) is then given in the frame that it turns.
    heading: str | None = None


Sources = dict[str, Annotated[Source, BeforeValidator(spelt_out)]]
Declarations = Annotated[
    dict[str, FieldConfig],
    BeforeValidator(
        lambda v: {name: {} for name in as_list(v)} if isinstance(v, list | str) else v
    ),
]
# Episode ids, or the path of a list of them.
Exclusions = Annotated[
    tuple[int, ...] | str, BeforeValidator(lambda v: [v] if type(v) is int else v)
]


@dataclass(frozen=True)
class DatasetConfig(Config):
    """One dataset of a mixture: where it lies, which episodes count, and where it keeps each field.

    Each entry of a config's `datasets` is one of these, or a dict with the same keys.

    Attributes:
        path: The dataset's folder, on a disk or in a bucket.
        weight: Its share of the samples, relative to the other weights. 0 skips the dataset.
        split: The split to train on, or a slice such as `"train[:95%]"`.
        val_split: The split or slice to validate on. By default `val` or `validation`, where there
            is one.
        state: Where this dataset keeps each declared state field, such as
            `{"position": "pose[0:3]"}`. By default, under the same name.
        action: Where it keeps each declared action field, in the same form.
        images: Its own name for each declared camera, or None for a camera that it lacks.
        language: The stored field that holds the instruction. `{"constant": TEXT}` gives every step
            the same one.
        last_action: Whether each episode's last action is `"real"` or a `"filler"`. By default, as
            the dataset records it.
        action_mask: A stored field that is 0 at each step whose action is unusable.
        statistics_of: Another dataset of the mixture, from the same robot, whose statistics this
            one shares.
        fraction: The share of the episodes to keep. They are spread evenly by id.
        min_length: Episodes with fewer steps are left out.
        exclude: The ids of episodes to leave out, or the path of a JSON list of them.
        filter: A function that takes a trajectory and says whether to keep it.
        transform: A function that takes a trajectory and returns a changed one. A checkpoint cannot
            replay it.
        cache_key: Your name for what `filter` and `transform` do. Their results are kept between
            runs only if it is set.
        index: The folder that `trackway index --out` wrote. By default, the dataset's own.
        depth_units: The metres in one stored unit of each depth camera. By default 0.001 for
            integers, and 1 for floats.
        drop_first: The steps to drop at the start of each episode, after any `ops` have seen them.
        drop_last: The steps to drop at its end.
        require_language: Leaves out episodes whose instruction is blank throughout.
        statistics: A run, a processor or another project's file. Its statistics are used in place
            of measured ones.
        fps: The dataset's steps in a second, where it does not record them.
        edits: The edits file to apply, as `trackway view` writes it. `""` applies none, and gives
            no warning.
        labels: Keeps only the episodes to which the edits give one of these labels.
        exclude_labels: Leaves out the episodes that have one of these labels.

    Examples:
        >>> import numpy as np, trackway
        >>> demos = {"path": "data/demos", "state": {"xy": "state[0:2]"}, "drop_first": 5}
        >>> data = trackway.load({"datasets": {"demos": demos}})
        >>> data.structure.state, int(data.batch(0)["step_id"].min())
        ({'xy': 2}, 5)
        >>> dataset = data.config.datasets["demos"]
        >>> dataset.dropped_steps, dataset.operations
        ((5, 0), {'dropped_steps': [5, 0]})
        >>> dataset.is_in_fraction(np.arange(3)).tolist()
        [True, True, True]
    """

    path: str
    weight: NonNegativeFloat = 1.0
    split: str = "train"
    val_split: str | None = None  # by default "val", where there is one
    state: Sources = field(default_factory=dict)
    action: Sources = field(default_factory=dict)
    images: dict[str, str | None] = field(default_factory=dict)  # None: it has no such camera
    language: str | TextSource | None = None
    last_action: Literal["recorded", "real", "filler"] = "recorded"
    action_mask: str | None = None  # a stored flag that is false where an action is unusable
    statistics_of: str | None = None  # another dataset of the same robot, whose units this shares
    fraction: _Share = 1.0
    min_length: PositiveInt = 1
    exclude: Exclusions = ()
    filter: Callable[[dict[str, Any]], Any] | None = None
    transform: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    # The user's name for what `filter` and `transform` do. Only with one are their results kept.
    cache_key: str | None = None
    index: str | None = None  # the folder that `trackway index --out` wrote
    # Metres in one stored unit of each depth camera. By default 0.001 for integers, and 1 for floats.
    depth_units: dict[str, PositiveFloat] = field(default_factory=dict)
    drop_first: NonNegativeInt = 0  # steps of each episode, after any `ops` have seen them
    drop_last: NonNegativeInt = 0
    require_language: bool = False  # leave out episodes whose instruction is blank throughout
    statistics: str | StatisticsSource | None = None  # saved ones, in place of measuring
    fps: PositiveFloat | None = None  # steps in a second, where it does not record that itself
    edits: str | None = None  # the file that `trackway view` writes. "" goes without, unwarned.
    labels: tuple[str, ...] = ()  # keep only episodes to which the edits give one of these
    exclude_labels: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if (self.labels or self.exclude_labels) and not self.edits:
            raise TrackwayError("Labels are kept in a file of edits. Name it as `edits`.")
        if any(source.increment for source in self.state.values()):
            raise TrackwayError("`increment` is for actions. A state is sampled as it is stored.")

    @property
    def dropped_steps(self) -> tuple[int, int]:
        """The steps dropped at an episode's start and at its end. The op `reached` drops the last."""
        has_differences = any(source.uses("reached") for source in self.action.values())
        return self.drop_first, max(self.drop_last, int(has_differences))

    @property
    def operations(self) -> dict[str, Any]:
        """The settings that change its steps' values, as JSON data. Empty if there are none."""
        groups = {"state": self.state, "action": self.action}
        declared: dict[str, Any] = {
            f"{group}/{name}": _as_computed(source)
            for group, sources in groups.items()
            for name, source in sources.items()
            if source.is_derived
        }
        if isinstance(self.language, TextSource):
            declared["language"] = self.language
        if any(self.dropped_steps):
            declared["dropped_steps"] = self.dropped_steps
        return to_json_data(declared)

    def is_in_fraction(self, episode_ids: Any) -> Any:
        """Say which episodes `fraction` keeps.

        Steps of the golden ratio spread the ids evenly. A larger fraction holds every smaller one.

        Args:
            episode_ids: Integers `[N]`.

        Returns:
            Booleans `[N]`, true for those that are kept.
        """
        parts = 1_000_000
        return episode_ids % parts * 618_033 % parts < math.ceil(self.fraction * parts)


@dataclass(frozen=True)
class GoalConfig(Config):
    """How each sample gets its goal, and what the goal holds."""

    source: str = "future"  # or "onward", "final", "recorded", "mixed", or a registered sampler
    fields: tuple[str, ...] | None = None  # state fields; all of them, or `goal` when recorded
    horizon: PositiveInt | None = None
    images: bool = True
    aligned: bool = True  # a goal image shares its history's crop and colour

    @property
    def is_relabelled(self) -> bool:
        return self.source != "recorded"


@dataclass(frozen=True)
class MixedGoalConfig(GoalConfig):
    """OGBench's goals: the sample's own state, a later one of its episode, or any in its dataset."""

    source: str = "mixed"
    p_curgoal: Annotated[float, Limits(ge=0, le=1)] = 0.0
    p_randomgoal: Annotated[float, Limits(ge=0, le=1)] = 0.0
    # A later state lies Geometric(1 - discount) steps on. Without this, all are equally likely.
    discount: Annotated[float, Limits(gt=0, lt=1)] | None = None

    def __post_init__(self) -> None:
        if self.p_curgoal + self.p_randomgoal > 1 + 1e-9:
            raise TrackwayError(
                f"`p_curgoal` and `p_randomgoal` add up to {self.p_curgoal + self.p_randomgoal:g}. "
                "Keep them within 1: later states get the rest."
            )


@dataclass(frozen=True)
class AugmentConfig(Config):
    """The random crop and colour change of each sample's frames."""

    scale_range: ScaleRange = (1.0, 1.0)
    aspect_ratio_range: RatioRange = (1.0, 1.0)
    brightness: Annotated[float, Limits(ge=0, le=1)] = 0.0
    contrast_range: FactorRange = (1.0, 1.0)
    saturation_range: FactorRange = (1.0, 1.0)
    hue: Annotated[float, Limits(ge=0, le=0.5)] = 0.0
    on_device: bool = False
    # A camera, and the one whose draws it shares.
    same_as: dict[str, str] = field(default_factory=dict, hash=False)

    @property
    def changes_colour(self) -> bool:
        factors = {*self.contrast_range, *self.saturation_range}
        return bool(self.brightness or self.hue or factors != {1.0})

    @property
    def centre_scale(self) -> float:
        return sum(self.scale_range) / 2


@dataclass(frozen=True)
class DataConfig(Config):
    """The settings of a mixture and of its batches.

    `trackway.load` takes one of these, or a dict with the same keys.

    Attributes:
        datasets: Each dataset's name, with its settings as a `DatasetConfig` or a dict.
        weight_by_size: True multiplies each weight by its dataset's number of training samples.
            `"all_splits"` multiplies it by the steps in all splits, as Octo and OpenVLA do.
        batch_size: The samples in a batch, over all processes.
        seed: Fixes the order, the goals and the augmentation.
        n_obs: The steps of history in an observation.
        n_action: The steps in an action chunk.
        scales: The numbers of steps over which changes of the state are taken. K scales add `delta`
            `[B, K, S]` to a batch.
        state: The state's fields, as a list of names, or as names with their encodings. By default,
            the numeric observations.
        action: The action's fields, in the same form.
        delta_fields: The state fields that `delta` holds.
        normalize: How numbers are scaled, such as `"gaussian"`, `"bounds"` or `"none"`. A dict
            gives a mode for each field or group.
        goal: How each sample gets a goal, such as `{"horizon": 50}`. It adds `goal` to a batch.
        language: Adds each sample's `language_instruction`.
        transitions: Adds `reward`, `next_observation`, `terminated` and `truncated`.
        sequences: Draws only steps whose whole chunk is real, and adds the states along the chunk.
        images: Each colour or depth camera to load, with its height and width in pixels.
        augment: The random crop and colour change of those cameras, such as
            `{"scale_range": [0.8, 1.0]}`.
        image_cache_bytes: The memory in which decoded frames may be kept.
        feed: How the data is read. `"indexed"` reads any step by its offset. `"device"` holds
            everything on the accelerator. `"stream"` reads shards in order, through TensorFlow.
        shuffle_bytes: The memory for shuffling in the `"runs"` order or on the `"stream"` feed. It
            also bounds reading ahead.
        extra: The keys of further stored numeric fields. They arrive unchanged under
            `batch["extra"]`.
        order: `"global"` permutes all samples. `"runs"` reads consecutive samples together, and is
            the default if any path is remote.
        resize: How a crop gets its size. `"area"` averages pixels, so that fine detail does not
            alias.
        disk_cache_bytes: How much of what is read from buckets may stay on the local disk.
        reduced_decoding: Decodes JPEGs at 1/2, 1/4 or 1/8 of their size, where every crop allows
            it.
        field_order: The order in which fields are joined: `"sorted"` by name, which is the default,
            or as `"declared"`.
        n_step: The steps that a transition spans. More than one needs `discount`.
        discount: The factor by which each step discounts the reward. A transition then also has
            `discount` `[B]`, the factor for its next value.
        layout: Gives batches the keys and shapes that the `"octo"` or the `"openpi"` model takes.
        resize_with_pad: Keeps each frame's aspect ratio, between black bars. By default only the
            `"openpi"` layout does.
        keep_image_prob: In the `"octo"` layout, the probability that a training sample keeps its
            goal image and not its instruction. By default it keeps both.
        fps: The model's steps in a second. Histories, chunks, deltas, goals and transitions are
            spaced at this rate in every dataset. By default a step is a stored step.
        value_goal: A second goal for each sample, for the values of goal-conditioned RL. It is
            drawn independently of `goal`. It has the same state fields, and no frames.

    Examples:
        >>> import trackway
        >>> datasets = {"demos": {"path": "data/demos"}, "arm": {"path": "data/arm", "weight": 0}}
        >>> config = trackway.load({"datasets": datasets, "n_action": 16}).config
        >>> isinstance(config, trackway.DataConfig), config.n_obs, config.n_action
        (True, 1, 16)
        >>> list(config.active_datasets()), config.dataset_id("demos")
        (['demos'], 1)
        >>> config.pads_frames, config.has_instructions
        (False, False)
    """

    datasets: dict[str, DatasetConfig] = field(default_factory=dict)
    weight_by_size: bool | Literal["all_splits"] = False
    batch_size: PositiveInt = 256
    seed: int = 0
    n_obs: PositiveInt = 1
    n_action: PositiveInt = 1
    scales: tuple[PositiveInt, ...] = ()
    state: Declarations | None = None
    action: Declarations | None = None
    delta_fields: tuple[str, ...] | None = None
    normalize: Mode | dict[str, Mode] = "gaussian"
    goal: Annotated[GoalConfig, GOAL_SAMPLERS] | None = None
    language: bool = False
    transitions: bool = False
    sequences: bool = False
    images: dict[str, tuple[PositiveInt, PositiveInt]] = field(default_factory=dict)
    augment: AugmentConfig = AugmentConfig()
    image_cache_bytes: NonNegativeInt = 0
    feed: Feed = "indexed"
    shuffle_bytes: PositiveInt = 256 << 20
    extra: tuple[str, ...] = ()
    order: Order | None = None
    resize: Resize = "bilinear"
    disk_cache_bytes: NonNegativeInt = 0
    reduced_decoding: bool = True
    field_order: Literal["sorted", "declared"] | None = None
    n_step: PositiveInt = 1
    discount: Annotated[float, Limits(ge=0, le=1)] | None = None
    layout: BatchLayout | None = None
    resize_with_pad: bool | None = None
    keep_image_prob: Annotated[float, Limits(ge=0, le=1)] | None = None
    fps: PositiveFloat | None = None
    value_goal: Annotated[GoalConfig, GOAL_SAMPLERS] | None = None

    @model_validator(mode="before")
    @classmethod
    def _default_goal_source(cls, values: Any) -> Any:
        """Once a goal is parsed, a source that was left out cannot be told from "future"."""
        is_octo = isinstance(values, dict) and values.get("layout") == "octo"
        if is_octo and isinstance(values.get("goal"), dict):
            return values | {"goal": {"source": "onward"} | values["goal"]}
        return values

    @property
    def pads_frames(self) -> bool:
        """Whether frames keep their aspect ratio, because of `resize_with_pad` or the layout."""
        return self.layout == "openpi" if self.resize_with_pad is None else self.resize_with_pad

    @property
    def has_instructions(self) -> bool:
        """Whether batches hold instructions. Both layouts require them, if only as blanks."""
        return self.language or self.layout is not None

    def __post_init__(self) -> None:
        if self.resize_with_pad and self.augment.on_device:
            raise TrackwayError(
                "`resize_with_pad` adds its bars on the host, and `augment.on_device` would crop "
                "and colour them. Drop one of the two."
            )
        if self.n_step > 1 and self.discount is None:
            raise TrackwayError("`n_step` sums rewards, so it needs a `discount`, such as 0.99.")
        if self.value_goal and not all(g and g.is_relabelled for g in (self.goal, self.value_goal)):
            raise TrackwayError(
                "`value_goal` is a second relabelled goal, with the fields of the first. "
                "Give both it and `goal` a `source` such as `future` or `mixed`."
            )
        if len(set(self.scales)) < len(self.scales):
            raise TrackwayError(f"`scales` repeats a value: {list(self.scales)}. Give each once.")
        keyed: dict[str, tuple[Any, Any]] = {}
        for name, dataset in self.datasets.items():
            functions = dataset.filter, dataset.transform
            if dataset.cache_key and keyed.setdefault(dataset.cache_key, functions) != functions:
                raise TrackwayError(
                    f"Dataset '{name}' has the `cache_key` of a dataset with other functions. "
                    "Give each its own."
                )
            other = self.datasets.get(dataset.statistics_of or "")
            if dataset.statistics_of and not (other and other.weight and not other.statistics_of):
                raise TrackwayError(
                    f"Dataset '{name}' cannot take the statistics of '{dataset.statistics_of}'. "
                    "Name a dataset of the mixture that has a weight, and statistics of its own."
                )

    def active_datasets(self) -> dict[str, DatasetConfig]:
        """Leave out the datasets whose weight is 0.

        Returns:
            The settings of the others, by sorted name.
        """
        active = {name: d for name, d in sorted(self.datasets.items()) if d.weight > 0}
        if not active:
            raise TrackwayError("No dataset has a positive weight. Name one under `datasets`.")
        return active

    def dataset_id(self, name: str) -> int:
        """Find the number that stands for a dataset in a batch's `dataset_id`.

        Args:
            name: A key of `datasets`.

        Returns:
            Its place among the sorted names. A dataset of weight 0 counts too, so that switching it
            off changes no other id.
        """
        return sorted(self.datasets).index(name)

"""Makes a loader config of the Open X tables."""

import copy
import difflib
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from trackway.config import as_list
from trackway.data.config import spelt_out
from trackway.data.open_x.datasets import DATASETS
from trackway.data.open_x.folders import ACTION_FIELDS, Folder, find_folder, find_indexes
from trackway.data.open_x.mixtures import MIXTURES
from trackway.data.stats.saved import OTHER_NAMES
from trackway.errors import TrackwayError
from trackway.threads import shared_pool

_CAMERAS = "primary", "secondary", "wrist"
_OCTO_SIZES = {"primary": [256, 256], "wrist": [128, 128]}
_OPENVLA_SIZES = {"primary": [224, 224]}
_LOOKED_FOR_AT_ONCE = 16


def open_x(
    mixture: str | Mapping[str, float],
    root: str | os.PathLike[str],
    *,
    like: Literal["octo", "openvla"] | None = None,
    without: Iterable[str] = (),
    statistics: str | os.PathLike[str] | None = None,
    language: bool = True,
    indexes: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Make the loader's config for a mixture of Open X-Embodiment datasets.

    Args:
        mixture: A published mixture, such as `"octo_magic_soup"` or
            `"openvla_magic_soup_plus_minus"`. Or one dataset's TFDS name, or a dict of such names
            and their weights. Each weight is multiplied by its dataset's number of steps, as Octo
            and OpenVLA do.
        root: The folder that holds `<name>/<version>/` for each dataset, on a disk or in a bucket.
        like: Whose choices to take where the two projects differ. A published mixture implies its
            own. `"octo"` blanks the instructions that Octo blanks. `"openvla"` loads one camera,
            normalises by percentiles, and drops Bridge's first step and all unlabelled episodes.
        without: Datasets to leave out of the mixture.
        statistics: A `dataset_statistics.json`, a run or a processor. Its statistics are used in
            place of measured ones.
        language: Whether batches have `language_instruction`.
        indexes: A folder that holds `<name>/` for each dataset, as `trackway index --out` wrote it.
            By default each index lies beside its dataset's shards.

    Returns:
        A plain dict for `trackway.load`, which you may print or edit. In its batches:

        - The action `[B, n_action, 7]` is x, y, z, roll, pitch, yaw and gripper. The gripper is 1
          when open, and is not normalised.
        - The state is the one field `proprio`.
        - The cameras are `primary`, 256 pixels a side, and `wrist`, 128. OpenVLA has `primary`
          alone, at 224. You may add `secondary` to `images`.

    Raises:
        TrackwayError: A dataset is absent or has another schema. The message names each one, and
            where to get it.

    Examples:
        >>> import trackway
        >>> config = trackway.open_x({"kuka": 1, "taco_play": 2}, root="data/open_x")
        >>> batch = trackway.load({**config, "n_obs": 2, "n_action": 4, "batch_size": 8}).batch(0)
        >>> batch["action"].shape, batch["observation"]["image"]["wrist"].shape
        ((8, 4, 7), (8, 2, 128, 128, 3))
    """
    if like not in (None, "octo", "openvla"):
        raise TrackwayError(f"`like` cannot be {like!r}. Give 'octo', 'openvla' or None.")
    is_published = isinstance(mixture, str) and mixture in MIXTURES
    project = like or (str(mixture).partition("_")[0] if is_published else None)
    weights = _weights(mixture, without)
    folders = _find_folders(os.fspath(root).rstrip("/"), weights)
    shared = {"statistics": os.fspath(statistics)} if statistics else {}
    datasets = {
        name: {"path": folders[name].path, "weight": weight, **shared}
        | _splits(folders[name])
        | _fields(name, project)
        | (_language(name, project) if language else {})
        for name, weight in weights.items()
    }
    if indexes:
        for name, index in find_indexes(os.fspath(indexes), folders).items():
            datasets[name]["index"] = index
    is_openvla = project == "openvla"
    config = {
        "datasets": datasets,
        "weight_by_size": "all_splits",
        "state": ["proprio"],
        "action": list(ACTION_FIELDS),
        "field_order": "declared",
        "normalize": {"default": "bounds_q99" if is_openvla else "gaussian", "gripper": "none"},
        "images": _OPENVLA_SIZES if is_openvla else _OCTO_SIZES,
        "resize": "area",
        "language": language,
    }
    return copy.deepcopy(config)  # It is there to be edited, and the tables are not.


def _weights(mixture: str | Mapping[str, float], without: Iterable[str]) -> dict[str, float]:
    named = MIXTURES.get(mixture, {mixture: 1.0}) if isinstance(mixture, str) else mixture
    weights = {_usual_name(name): weight for name, weight in named.items()}
    if len(weights) < len(named):
        raise TrackwayError(f"Two of {', '.join(named)} are names of one dataset. Give it once.")
    left_out = set(map(_usual_name, as_list(without)))
    return {name: weight for name, weight in weights.items() if weight and name not in left_out}


def _usual_name(name: str) -> str:
    if name in DATASETS or name in OTHER_NAMES:
        return OTHER_NAMES.get(name, name)
    known = [*MIXTURES, *DATASETS]
    close = [other for other in known if other.startswith(name)]
    close = close or difflib.get_close_matches(name, known)
    raise TrackwayError(
        f"Trackway knows no Open X dataset or mixture '{name}'. "
        + (f"Did you mean {' or '.join(close)}?" if close else f"It knows: {', '.join(known)}.")
    )


def _find_folders(root: str, names: Iterable[str]) -> dict[str, Folder]:
    """One error names all that are wrong, so that one download can mend them."""
    pool = shared_pool("opening", _LOOKED_FOR_AT_ONCE)
    searches = {name: pool.submit(find_folder, root, name) for name in names}
    errors = (search.exception() for search in searches.values())
    if faults := [str(error) for error in errors if type(error) is TrackwayError]:
        raise TrackwayError("\n".join([*faults, "Or leave datasets out, with `without`."]))
    return {name: search.result() for name, search in searches.items()}


def _splits(folder: Folder) -> dict[str, str]:
    if "val" in folder.episodes:
        return {"split": "train", "val_split": "val"}
    count = folder.episodes.get("train", 0)
    has_rest = round(95 * count / 100) < count
    return {"split": "train[:95%]"} | ({"val_split": "train[95%:]"} if has_rest else {})


def _fields(name: str, project: str | None) -> dict[str, Any]:
    row = DATASETS[name]
    *pose, gripper = row.action
    pose = [spelt_out(source) | {"increment": row.has_increments} for source in pose]
    fields = {
        "action": dict(zip(ACTION_FIELDS, [*pose, gripper], strict=True)),
        "last_action": "real",
        "state": {"proprio": row.state},
        "images": dict(zip(_CAMERAS, row.cameras, strict=True)) | dict(row.depth),
        "fps": row.fps,
    }
    if project == "openvla" and name == "bridge_dataset":  # Its first action is all zeros.
        fields["drop_first"] = 1
    return copy.deepcopy(fields)  # Rows share parts, and editing one must leave the others alone.


def _language(name: str, project: str | None) -> dict[str, Any]:
    row = DATASETS[name]
    if project == "octo" and not row.octo_reads_language:
        return {"language": {"constant": ""}}
    return {"language": row.language} | ({"require_language": True} if project == "openvla" else {})

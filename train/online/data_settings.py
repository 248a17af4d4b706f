"""Which loader settings an online run honours. Its skills fix the rest, so those must agree."""

import dataclasses
import logging

from trackway.config import changed_settings, to_json_data
from trackway.data.fields.resolve import resolve
from trackway.data.fields.structure import Layout
from trackway.data.loader import Loader
from train.common.data_settings import BATCHES, DATASET, check_data_settings, refuse
from train.online.config import OnlineConfig
from train.online.pretrained import Pretrained, declaration
from train.runs.run import Run

log = logging.getLogger("trackway.train")


def check_settings(
    run: Run, config: OnlineConfig, trainer: str, use_skills: bool, learns_offline: bool
) -> None:
    """Before any pretraining."""
    honoured, of_datasets = BATCHES | {"sequences"}, DATASET
    if use_skills and not config.skills:  # Pretraining takes the settings, unless it has its own.
        pretraining = config.pretrain.get("data", {})
        honoured -= {
            key
            for key, value in to_json_data(config.data).items()
            if key in ("batch_size", "feed") and pretraining.get(key, value) != value
        }
    else:
        # Offline windows are labelled in large batches, on the host.
        honoured -= {"batch_size", "feed"} if config.data.feed == "device" else {"batch_size"}
        of_datasets -= {"val_split"}
        if use_skills and config.data.datasets and not learns_offline:
            log.warning(
                "With its skills given, this run learns nothing from `data.datasets`, whatever its "
                "settings. They serve only for the picture of a maze."
            )
    if config.skills and not config.data.datasets:
        honoured = frozenset()
    check_data_settings(run, config, trainer, honoured, of_datasets)


def check_agrees(run: Run, config: OnlineConfig, pretrained: Pretrained, windows: Loader) -> None:
    """`windows` is the offline data, as opened in the skills' own form."""
    data, spec = config.data, pretrained.spec
    layout, changed = spec.structure.layouts[pretrained.dataset], changed_settings(data)
    fixed_by = (
        f"the skills in {pretrained.origin} have"
        if spec.network.skills
        else "a run without skills has"
    )
    reasons = {}
    if "n_action" in changed and data.n_action != spec.n_action:
        reasons["n_action"] = f"{fixed_by} n_action={spec.n_action}"
    for key in {"state", "action"}.intersection(changed):
        asked = to_json_data(getattr(data, key))
        kept = {
            name: declaration(field, layout.state) for name, field in getattr(layout, key).items()
        }
        if asked.keys() != getattr(spec.structure, key).keys() or asked | kept != asked:
            reasons[key] = f"{fixed_by} {key}={kept}"
        elif data.field_order == "declared" and list(asked) != list(kept):
            reasons["field_order"] = f"{fixed_by} the order {list(kept)}"
    if not reasons:
        # As for train.skills, actions take bounds unless a mode is given for them.
        modes = data.normalize if "normalize" in changed else {}
        modes = modes if isinstance(modes, str) else {"action": "bounds", **modes}
        structure = resolve(dataclasses.replace(windows.config, normalize=modes), windows.schemas)
        if any(_modes(other) != _modes(layout) for other in structure.layouts.values()):
            reason = f"{fixed_by} the modes {_modes(layout)}"
            if "normalize" in changed:
                reasons["normalize"] = reason
            else:
                log.info("`data.normalize` is not used: %s.", reason)
    refuse(run, reasons)


def _modes(layout: Layout) -> dict[str, str]:
    groups = {"observation": layout.state, "action": layout.action}
    return {
        f"{group}/{name}": field.mode
        for group, fields in groups.items()
        for name, field in fields.items()
    }

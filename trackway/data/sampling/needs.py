"""Which statistics a config needs of one dataset."""

from typing import NamedTuple

from trackway.data.config import DataConfig, Mode
from trackway.data.fields import codec
from trackway.data.fields.field_spec import FieldSpec
from trackway.data.fields.structure import BatchSpec
from trackway.data.stats.statistics import delta_key
from trackway.data.stride import ONE_TO_ONE, Stride


class Need(NamedTuple):
    role: str  # "state", "action" or "delta"
    name: str  # of the declared field
    spec: FieldSpec
    reach: int = 0  # a delta's stored steps, or the chunk length of a relative action
    flag: str | None = None  # the stored key that marks usable actions
    stride: Stride = ONE_TO_ONE  # of an action, where that changes its values

    @property
    def mode(self) -> Mode:
        return self.spec.delta_mode if self.role == "delta" else self.spec.mode

    @property
    def width(self) -> int:
        return self.spec.delta_width if self.role == "delta" else self.spec.width


def find_needs(config: DataConfig, structure: BatchSpec, dataset: str) -> dict[str, Need]:
    """By the key of their statistics."""
    layout = structure.layouts[dataset]
    needs = {codec.state_key(n): Need("state", n, spec) for n, spec in layout.state.items()}
    for name, spec in layout.action.items():
        reach = config.n_action if spec.origin or spec.heading else 1
        stride = layout.stride if spec.increment or reach > 1 else ONE_TO_ONE
        needs[codec.action_key(name)] = Need(
            "action", name, spec, reach, layout.action_mask, stride
        )
    for name in sorted(structure.delta.keys() & layout.state.keys()):
        for scale in config.scales:
            needs[delta_key(scale, name)] = Need(
                "delta", name, layout.state[name], layout.stride.offset(scale)
            )
    return needs

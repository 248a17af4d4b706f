"""All that rebuilds a policy besides its weights and statistics, as plain data."""

from dataclasses import dataclass, fields
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from trackway.config import Config
from trackway.data.config import GoalConfig, Resize
from trackway.data.fields.structure import BatchSpec
from trackway.data.images import depth
from trackway.data.loader import Loader
from trackway.data.observations import ProcessorSpec
from trackway.errors import TrackwayError
from trackway.policies.execution import ExecutionConfig
from trackway.policies.networks.heads import DDPM_STEPS
from trackway.registry import NETWORKS

AnyNetwork = Any  # the settings of a registered kind


@dataclass(frozen=True)
class PolicySpec(Config):
    network: Annotated[AnyNetwork, NETWORKS]
    execution: ExecutionConfig
    structure: BatchSpec
    n_obs: int
    n_action: int
    scales: tuple[int, ...]
    goal: GoalConfig | None
    images: dict[str, tuple[int, int]]
    crop_scale: float
    transformed: tuple[str, ...]  # datasets that went through a trajectory transform
    default_dataset: str | None  # None where a mixture leaves the units open
    can_act: bool = True  # false until training has reached the part that gives actions
    resize: Resize = "bilinear"
    pads_frames: bool = False
    instruction_width: int | None = None  # of an embedded instruction, if it reads one

    def __post_init__(self) -> None:
        if not (steps := self.denoising_steps):
            return
        if self.head_kind not in ("ddpm", "flow"):
            raise TrackwayError(
                "Only the `ddpm` and `flow` heads denoise. Drop `execution.denoising_steps`."
            )
        if self.head_kind == "ddpm" and steps > (most := self.network.head.steps or DDPM_STEPS):
            raise TrackwayError(
                f"execution.denoising_steps={steps} is more than the head has. Use at most {most}."
            )

    @classmethod
    def for_data(
        cls,
        data: Loader,
        network: AnyNetwork,
        execution: ExecutionConfig | None = None,
        instruction_width: int | None = None,
    ) -> "PolicySpec":
        if data.config.layout:
            raise TrackwayError("Trackway's networks take its own batches. Drop `layout`.")
        processor = ProcessorSpec.for_data(data.config, data.structure)
        shared = _processor_fields(processor)
        return cls(
            network, execution or ExecutionConfig(), **shared, instruction_width=instruction_width
        )

    @property
    def head_kind(self) -> str | None:
        """That of the built-in cloning network's head. None for any other network."""
        return self.network.head.kind if self.network.kind == "bc" else None

    @property
    def denoising_steps(self) -> int | None:
        return self.execution.denoising_steps

    @property
    def processor(self) -> ProcessorSpec:
        return ProcessorSpec(**_processor_fields(self))

    @property
    def has_goal_images(self) -> bool:
        return self.processor.has_goal_images

    @property
    def action_shape(self) -> tuple[int, int]:
        return self.n_action, sum(self.structure.action.values())

    def build_network(self, dtype: Any = jnp.float32) -> Any:
        """Every network maps (inputs, a key for each row) to a dict with `action` [B, T, A]."""
        return NETWORKS[self.network.kind](self.network, self, dtype)

    def initial_params(self, key: jax.Array) -> Any:
        width = sum(self.structure.state.values())
        observation = self._blank_frames(1, self.n_obs)
        observation["state"] = np.zeros((1, self.n_obs, width), np.float32)
        if self.structure.is_padded:
            observation["state_mask"] = np.ones((1, width), bool)
        inputs = {"observation": observation}
        if self.goal:
            inputs["goal"] = {"state": np.zeros((1, sum(self.structure.goal.values())), np.float32)}
            inputs["goal"] |= self._blank_frames(1) if self.has_goal_images else {}
        if self.instruction_width:
            embedding = np.zeros((1, self.instruction_width), np.float32)
            inputs["language"] = {"embedding": embedding, "mask": np.ones(1, bool)}
        return self.build_network().init(key, inputs, np.zeros(1, np.uint32))["params"]

    def _blank_frames(self, *leading: int) -> dict[str, Any]:
        part: dict[str, Any] = {"image": {}}
        for name, size in self.images.items():
            if name in self.structure.depth_cameras:
                depth.put(part, name, np.zeros((*leading, *size, 1), np.float32))
            else:
                part["image"][name] = np.zeros((*leading, *size, 3), np.uint8)
        return part


def _processor_fields(spec: ProcessorSpec | PolicySpec) -> dict[str, Any]:
    """All but those of a layout, which no policy has."""
    shared = {field.name for field in fields(PolicySpec)}
    return {f.name: getattr(spec, f.name) for f in fields(ProcessorSpec) if f.name in shared}

"""One raw observation with its action, which loading replays as proof that nothing has drifted."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trackway.checkpoints import PROBE_FILE
from trackway.data.fields.structure import columns_of
from trackway.data.sampling.features import Batch
from trackway.data.storage.schema import OBSERVATION
from trackway.errors import TrackwayError
from trackway.policies.policy import Policy, predict
from trackway.policies.pretrained.text import TextEncoder
from trackway.policies.spec import PolicySpec

# In normalised units: above rounding between machines and decoders, below any real fault.
_STATE_TOLERANCE, _IMAGE_TOLERANCE = 1e-3, 2e-2
_KEYS = np.zeros(1, np.uint32)
_INSTRUCTION = "Pick up the red block."  # Saved probes depend on these words.

# Dataset name -> one step's stored fields, and the batch that the loader makes of it.
Examples = Mapping[str, tuple[Mapping[str, np.ndarray], Batch]]


def write_probe(
    folder: Path,
    spec: PolicySpec,
    params: Any,
    examples: Examples,
    text_encoder: TextEncoder | None = None,
) -> None:
    language = {"language": text_encoder.embed([_INSTRUCTION])} if text_encoder else {}
    probe: dict[str, Any] = {}
    for number, dataset in enumerate(spec.structure.layouts):
        raw, batch = examples[dataset]
        probe |= {f"{number}/input/{key.removeprefix(OBSERVATION)}": v for key, v in raw.items()}
        # From the loader's batch, so that replaying compares the policy's path with training's.
        outputs = predict(spec.build_network(), params, _inputs(spec, batch) | language, _KEYS)
        probe[f"{number}/action"] = np.asarray(outputs["action"])
    np.savez(folder / PROBE_FILE, allow_pickle=False, **probe)


def read_example(folder: Path, policy: Policy) -> tuple[dict[str, np.ndarray], Batch]:
    """The raw observation that was kept, and the network input that `policy` makes of it."""
    raw = {name: _read(folder, policy, f"input/{name}") for name in policy.observation_fields}
    policy.reset(seed=0)
    policy.observe(
        {"language_instruction": _INSTRUCTION} | raw, raw if policy.goal_fields else None
    )
    inputs = policy.network_input()
    policy.reset(seed=0)
    return raw, inputs


def replay_probe(folder: Path, policy: Policy) -> None:
    expected = _read(folder, policy, "action")
    action = policy.predict(read_example(folder, policy)[1], _KEYS)["action"]
    tolerance = _IMAGE_TOLERANCE if policy.spec.images else _STATE_TOLERANCE
    if action.shape != expected.shape or not np.allclose(action, expected, tolerance, tolerance):
        raise TrackwayError(
            f"{folder} no longer gives the action that it gave when it was saved, so its weights or "
            "its preprocessing have changed. Copy the whole checkpoint again."
        )


def _read(folder: Path, policy: Policy, name: str) -> np.ndarray:
    number = list(policy.spec.structure.layouts).index(policy.dataset)
    try:
        with np.load(folder / PROBE_FILE) as probe:
            return probe[f"{number}/{name}"]
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise TrackwayError(
            f"{folder / PROBE_FILE} cannot be read ({error}). Restore the original."
        ) from None


def _inputs(spec: PolicySpec, batch: Batch) -> Batch:
    """Only one raw step is kept, so it serves as its own relabelled goal."""
    observation = batch["observation"]
    inputs = {key: batch[key] for key in batch.keys() & {"observation", "delta_state_mask"}}
    if spec.structure.is_padded and "action_mask" in batch:
        inputs["action_mask"] = batch["action_mask"]
    if not spec.goal:
        return inputs
    goal = {"state": batch["goal"]["state"]}
    if spec.goal.is_relabelled:
        columns = list(columns_of(spec.structure.state, spec.structure.goal))
        goal["state"] = observation["state"][:, -1, columns]
    if spec.has_goal_images:
        for key in observation.keys() & {"image", "depth", "depth_mask"}:
            goal[key] = {name: frames[:, -1] for name, frames in observation[key].items()}
    return inputs | {"goal": goal}

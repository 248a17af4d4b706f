"""The public datasets that faults are planted in, and which of them thresholds were chosen on.

docs/benchmarks.md names the rules that were drawn from the held-out ones.
"""

from pathlib import Path
from typing import Any, NamedTuple

from trackway.data.storage.schema import INFO_FILE
from trackway.inspection.findings import Sighting
from trackway.inspection.reading import Episode

CACHE = Path("runs/findings")


class Public(NamedTuple):
    path: str  # inside the folder of public data
    is_held_out: bool
    settings: dict[str, Any] | None = None  # for `convert`, or None where it is RLDS already


def _bag(fps: int, observation: str, action: str, seconds: int) -> dict[str, Any]:
    """A recording is one episode, so it is cut into several."""
    return {
        "fps": fps,
        "observation": observation,
        "action": action,
        "options": {"max_seconds": seconds},
    }


DATASETS = {
    "pusht": Public("pusht.zarr", False, {"observation": "state,img"}),
    "bridge": Public("bridge_dataset", False),
    "door": Public("minari/D4RL/door/human-v2", False, {}),
    "maze-medium": Public("d4rl/maze2d-medium-v1.hdf5", False, {}),
    "pendulum": Public("experts/expert_pendulum.npz", False, {}),
    "widowx": Public(
        "bags/wx200_arm/waist_diagnostics.bag",
        False,
        _bag(10, "/wx200/joint_states", "/wx200/commands/joint_single", 10),
    ),
    "gr1": Public("lerobot_v2", True, {"exclude": "egoview"}),
    "maze-umaze": Public("d4rl/maze2d-umaze-v1.hdf5", True, {}),
    "soccer": Public("d4rl/soccer.hdf5", True, {}),
    "cartpole": Public("experts/expert_cartpole.npz", True, {}),
    "mouse": Public("mouse_arm/clips", True, {}),
    "drone": Public("bags/drone_mcap", True, _bag(10, "/cf_logpos", "/cf_controll", 5)),
    "rover": Public("bags/rover_sqlite3", True, _bag(5, "/scan", "/cmd_vel", 6)),
}
# Besides where a dataset lacks the field that a kind is about.
NOT_APPLICABLE = {
    ("pendulum", "lag"): "a torque against gravity is neither a position nor a rate",
    ("pendulum", "idle_end"): "its episodes are meant to end in a rewarded hold",
    ("drone", "lag"): "its actions are a controller's inner values",
}


FAULTY_FIELDS = {"bridge": ("is_last", "observation/image_3")}  # never set, and always black


def is_truly_faulty(name: str, episode: Episode, seen: Sighting) -> bool:
    """Whether a finding in the untouched data is of a fault that is known by other means."""
    if name == "drone":  # Motion capture is lost at 7.59 s. The estimate runs away, and is zeroed.
        return episode.id > 0 and seen.kind in ("outlier", "jump", "stuck")
    if name == "widowx":  # A second passes between its first two commands.
        return (seen.kind, episode.id) == ("idle_start", 0)
    # The mazes set their terminal flag on several rows running, which repeat each other.
    return name.startswith("maze") and seen.kind in ("short", "duplicate") and episode.length <= 2


def as_rlds(name: str, root: Path) -> Path:
    """Converted on first use."""
    public, folder = DATASETS[name], CACHE / name
    if public.settings is None:
        return root / public.path
    if not (folder / INFO_FILE).exists():
        from pipelines.conversion import convert

        convert(root / public.path, folder, public.settings, workers=1)
    return folder

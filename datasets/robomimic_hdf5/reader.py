"""robomimic HDF5, and its relatives LIBERO and Isaac Lab: one group under `data/` per episode."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

import h5py

from pipelines.sources import BadSource, Entry, Episode, hdf5
from pipelines.sources.columns import Rows
from pipelines.sources.flat import group
from pipelines.sources.reader import natural_order
from trackway.config import Config


class RobomimicReader(hdf5.Hdf5Reader):
    @dataclass(frozen=True)
    class Options(Config):
        mask: str | None = None  # a subset, such as "better"
        # Turn off where `dones` marks every last step, whatever happened.
        dones_are_terminal: bool = True
        # LIBERO stores obs[t] after actions[t]. This pairs it with actions[t + 1].
        observed_after_action: bool = False

    def recognises(self) -> bool:
        data = self.file.get("data")
        first = next(iter(data.values()), None) if isinstance(data, h5py.Group) else None
        return isinstance(first, h5py.Group) and any(key in first for key in ("actions", "obs"))

    def entries(self) -> Iterator[Entry]:
        if "data" not in self.file:
            raise BadSource("It has no group `data`. Remove it, or choose another format")
        masks = {name: set(demos.asstr()[:]) for name, demos in self.file.get("mask", {}).items()}
        subset, names = self.options.mask, sorted(self.file["data"], key=natural_order)
        if subset:
            if subset not in masks:
                raise BadSource(f"It has no mask '{subset}'. It has: {', '.join(masks) or 'none'}")
            names = [name for name in names if name in masks[subset]]
        train, valid = (
            masks.get(f"{subset}_{split}", masks.get(split)) for split in ("train", "valid")
        )
        if both := (train or set()) & (valid or set()):
            self.warnings.append(f"{len(both)} demos are in both splits. They go to `val` alone.")
        for name in names:
            split = "train" if train is None or name in train else "other"
            steps = self.file["data"][name].attrs.get("num_samples")
            yield Entry(name, steps, "val" if valid and name in valid else split)

    def read(self, name: str) -> Episode:
        extra = hdf5.arrays(self.file["data"][name])
        # Raw recordings hold only the simulator's state.
        names = group(extra, "obs") or group(extra, "states")
        following = {field: extra.pop(key) for field, key in group(extra, "next_obs").items()}
        action, reward, dones = (extra.pop(key, None) for key in ("actions", "rewards", "dones"))
        is_shifted = self.options.observed_after_action
        has_final = not is_shifted and bool(names) and following.keys() >= names.keys()
        observation = {
            field: Rows(extra[key], 0, len(extra[key]), following[field] if has_final else None)
            for field, key in names.items()
        }
        extra = {key: array for key, array in extra.items() if key not in names.values()}
        if is_shifted:
            action, reward = (a if a is None else Rows(a, 1, len(a)) for a in (action, reward))
            extra = {key: Rows(array, 1, len(array)) for key, array in extra.items()}
        is_done = dones is not None and len(dones) > 0 and bool(dones[-1].any())
        problem = json.loads(self.file["data"].attrs.get("problem_info", "{}"))
        instruction = problem.get("language_instruction")
        return Episode(
            observation,
            action,
            reward,
            terminated=is_done and self.options.dones_are_terminal,
            has_final_observation=has_final or is_shifted,
            language_instruction=None if instruction is None else "".join(instruction).strip('"'),
            extra=extra,
            source_names={"action": "actions", "reward": "rewards", **names},
        )

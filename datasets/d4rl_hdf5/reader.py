"""D4RL-style HDF5: flat arrays in which `terminals` and `timeouts` end the episodes."""

from pipelines.sources import BadSource, flat, hdf5


class D4rlReader(hdf5.Hdf5Reader, flat.FlatReader):
    Options = flat.BoundaryOptions  # type: ignore[assignment]

    def recognises(self) -> bool:
        has_flags = "terminals" in self.file or "timeouts" in self.file
        is_d3rlpy = "episode_terminals" in self.file
        return (
            "observations" in self.file and "actions" in self.file and has_flags and not is_d3rlpy
        )

    def describe(self) -> flat.Table:
        if not self.recognises():
            raise BadSource(
                "It is not in D4RL's layout: `observations`, `actions`, and `terminals` or "
                "`timeouts`. Remove it, or choose another format"
            )
        arrays = {k: v for k, v in hdf5.arrays(self.file).items() if not k.startswith("metadata/")}
        rows = len(arrays["actions"])
        terminals, timeouts = (flat.read_flags(arrays, k, rows) for k in ("terminals", "timeouts"))
        ends, terminated = flat.find_ends(terminals, timeouts, self.options, self.warnings)
        return flat.Table(
            arrays,
            flat.group(arrays, "observations"),
            ends,
            action="actions",
            reward="rewards" if "rewards" in arrays else None,
            terminated=terminated,
            next_observation=flat.group(arrays, "next_observations"),
            used=("terminals", "timeouts"),
        )

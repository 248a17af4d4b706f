"""D4RL-style HDF5: flat arrays in which `terminals` and `timeouts` end the episodes."""

from pipelines.sources import BadSource, flat, hdf5


class D4rlReader(hdf5.Hdf5Reader, flat.FlatReader):
    Options = flat.BoundaryOptions  # type: ignore[assignment]

    def recognises(self) -> bool:
        names = set(self.file)
        has_flags = bool(names & {"terminals", "timeouts"}) and not names & flat.LOGGERS_FLAGS
        return has_flags and names >= {"observations", "actions"}

    def describe(self) -> flat.Table:
        if not self.recognises():
            raise BadSource(
                "It is not in D4RL's layout: `observations`, `actions`, and `terminals` or "
                "`timeouts` with no other flags. Remove it, or try the format flat_arrays"
            )
        arrays = {k: v for k, v in hdf5.arrays(self.file).items() if not k.startswith("metadata/")}
        rows = len(arrays["actions"])
        terminals, timeouts = (
            flat.flagged_rows(arrays, k, rows) for k in ("terminals", "timeouts")
        )
        ends, terminated = flat.find_ends(rows, terminals, timeouts, self.options, self.warnings)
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

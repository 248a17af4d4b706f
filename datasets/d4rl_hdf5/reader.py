"""D4RL-style HDF5: flat arrays in which `terminals` and `timeouts` end the episodes."""

from pipelines.sources import BadSource, conventions, flat, hdf5


class D4rlReader(hdf5.Hdf5Reader, flat.FlatReader):
    Options = conventions.LoggerOptions  # type: ignore[assignment]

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
        arrays, notes = hdf5.flat_contents(self.file)
        if "actions" not in arrays:
            raise BadSource(
                "It is a group, where D4RL has one array. Pass --format flat_arrays", "actions"
            )
        rows = len(arrays["actions"])
        observation = flat.group(arrays, "observations")
        terminals, timeouts = (
            flat.flagged_rows(arrays, k, rows) for k in ("terminals", "timeouts")
        )
        ends, terminated = flat.find_ends(rows, terminals, timeouts, self.options, self.warnings)
        return flat.Table(
            arrays,
            observation,
            ends,
            action="actions",
            reward="rewards" if "rewards" in arrays else None,
            terminated=terminated,
            next_observation=flat.group(arrays, "next_observations"),
            observes_one_more=any(len(arrays[k]) == rows + len(ends) for k in observation.values()),
            used=("terminals", "timeouts"),
            notes=notes,
        )

    def settle(self, table: flat.Table) -> flat.Table:
        return conventions.settle(table, self.options, self.request)

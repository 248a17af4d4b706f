"""`trackway mix`: what a mixture will deliver."""

from collections.abc import Mapping
from typing import Any

from pipelines.feeds import open_data


def describe_mixture(config: Mapping[str, Any], steps: int | None = None) -> str:
    """A table of shares, sizes and repeats, for a loader's config or a trainer's."""
    data = open_data(config.get("data", config))
    steps = steps or config.get("steps")
    total = steps * data.config.batch_size if steps else sum(data.sizes.values())
    rows = [("dataset", "weight", "share", "samples", "repeats")]
    for name, size in data.sizes.items():
        share, weight = data.shares[name], data.config.datasets[name].weight
        rows.append(
            (name, f"{weight:g}", f"{share:.1%}", f"{size:,}", f"{total * share / size:,.2f}")
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    ]
    span = (
        f"{steps:,} steps of {data.config.batch_size} samples"
        if steps
        else f"{total:,} samples, the size of all datasets together (see --steps)"
    )
    lines.append(f"Repeats are passes over each dataset in {span}.")
    if skipped := [name for name in sorted(data.config.datasets) if name not in data.sizes]:
        lines.append(f"Skipped for a weight of 0: {', '.join(skipped)}.")
    return "\n".join(lines)

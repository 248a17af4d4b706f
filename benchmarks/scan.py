"""Updates in one compiled scan beside one call for each: `python -m benchmarks.scan DATASET`.

It needs no TensorFlow, so a dataset converted elsewhere can be timed on any accelerator.
"""

import argparse
import time

import jax

import trackway
from benchmarks.harness import print_table
from trackway.config import parse
from train.tseq import Planner, TSeqConfig

# Width, batch size, and the scan's precision.
CASES = ((256, 256, "float32"), (1024, 16_384, "bfloat16"))


def updates_per_second(
    path: str, width: int, size: int, feed: str, precision: str, seconds: float
) -> float:
    data = {"datasets": {"d": {"path": path}}, "batch_size": size, "feed": feed}
    settings = {"network": {"hidden_dims": [width, width]}, "precision": precision, "steps": 10**8}
    config = parse(TSeqConfig, settings | {"data": data})
    opened = trackway.load(config.data)
    learner = Planner(config, opened, opened)
    state, step = learner.placement.replicate(learner.initial_state()), 0
    for duration in (0, seconds):  # The first round compiles.
        start, first, pending = time.perf_counter(), step, None
        while step == first or time.perf_counter() - start < duration:
            advance = learner.advance(state, step, config.steps)
            jax.block_until_ready(pending)
            state, step, pending = advance.state, advance.step, advance.metrics
        jax.block_until_ready(state)
    return (step - first) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="any with state and actions")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--small", action="store_true", help="leave out the case that needs a GPU")
    parsed, rows = parser.parse_args(), []
    for width, size, precision in CASES[: 1 if parsed.small else None]:
        stepped, scanned = (
            updates_per_second(parsed.dataset, width, size, *how, parsed.seconds)
            for how in (("indexed", "float32"), ("device", precision))
        )
        case = f"2x{width}, batch {size:,}, {precision}"
        rows.append((case, f"{scanned:,.0f}", f"{stepped:,.0f}", f"{scanned / stepped:.1f}"))
    print(jax.devices()[0].device_kind)
    print_table(("Case", "Scanned, updates/s", "One by one in float32", "Ratio"), rows)


if __name__ == "__main__":
    main()

"""The page of `trackway inspect --html`. Every part has a budget, so no dataset makes it large."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trackway.data import windows
from trackway.data.images import frames
from trackway.data.storage.schema import LANGUAGE_KEYS, OBSERVATION, Schema, default_delta_fields
from trackway.inspection.cameras import evenly
from trackway.inspection.edited import kept_episodes, spread_over_kept
from trackway.inspection.examine import Report, sample_episodes
from trackway.inspection.findings import name_episodes
from trackway.inspection.reading import Episode, language_key
from trackway.inspection.signals import WIDEST
from trackway.inspection.text import describe_edits, describe_lag, rate_of
from trackway.pages.page import data_url, histogram, numbers, shortened, write_page
from trackway.text import in_bytes

USUAL_SCALES = (1, 4, 16)
_FINDINGS, _CASES, _FIELDS = 60, 6, 200
_HISTOGRAMS, _DELTA_COLUMNS, _STEPS_SAMPLED_PER_EPISODE = 160, 32, 200
_EPISODES, _FLAGGED_EPISODES, _PLOTTED_COLUMNS, _PLOTTED_STEPS = 10, 6, 96, 300
_CAMERAS, _FRAMES_PER_EPISODE, _FRAME_SIDE = 6, 72, 160


def write_dataset_page(path: Path, report: Report, scales: Sequence[int] = ()) -> None:
    overview, schema = report.overview, report.overview.schema
    scales = scales or overview.manifest.get("settings", {}).get("scales") or USUAL_SCALES
    findings: list[dict[str, Any]] = [
        finding.as_json(_CASES if finding.singles_out else 2)
        | {"episodes": name_episodes(finding), "summary": shortened(finding.summary)}
        for finding in report.findings[:_FINDINGS]
    ]
    fields = sorted(schema.fields.items())
    content = {
        "title": str(overview.folder),
        "name": overview.name + rate_of(overview),
        "edits": describe_edits(report),
        "lag": describe_lag(report),
        "splits": [
            totals | {"name": split, "size": in_bytes(totals["bytes"])}
            for split, totals in report.splits().items()
        ],
        "fields": [[key, str(field), field.encoding] for key, field in fields[:_FIELDS]],
        "findings": findings,
        "more_findings": len(report.findings) - len(findings),
        "lengths": [
            [split, histogram(np.array(lengths))]
            for split, lengths in report.lengths.items()
            if lengths
        ],
        **_distributions(report, scales),
        "episodes": [_for_viewer(report, episode) for episode in _viewed(report)],
    }
    write_page(path, f"Trackway: {overview.folder}", "dataset.js", content)


def _shown_columns(schema: Schema, keys: Sequence[str], most: int) -> dict[str, int]:
    """How many of each field's first columns fit, dealt in turn so that every field has some."""
    widths = {key: schema.steps[key].size for key in keys if schema.steps[key].size <= WIDEST}
    turns = (key for column in range(WIDEST) for key, width in widths.items() if column < width)
    return dict(collections.Counter(itertools.islice(turns, most)))


def _signal_keys(schema: Schema) -> list[str]:
    """Actions come first, so that they are shown however many fields are observed."""
    return [
        key
        for group in ("action", "observation", "reward")
        for key, field in sorted(schema.steps.items())
        if field.is_numeric and key.split("/")[0] == group
    ]


def _distributions(report: Report, scales: Sequence[int]) -> dict[str, Any]:
    overview, schema = report.overview, report.overview.schema
    moving = overview.manifest.get("delta_fields") or default_delta_fields(schema.state_fields)
    of_values = _shown_columns(schema, _signal_keys(schema), _HISTOGRAMS)
    keys = [OBSERVATION + name for name in moving] or {"observation"} & {*_signal_keys(schema)}
    of_deltas = _shown_columns(schema, list(keys), _DELTA_COLUMNS)
    parts: dict[tuple[str, int], list[np.ndarray]] = collections.defaultdict(list)
    sampled, rng = 0, np.random.default_rng(0)
    for episode in sample_episodes(overview, report.edits):
        # At random, because evenly spaced steps could beat against a gait.
        steps = rng.permutation(episode.length)[:_STEPS_SAMPLED_PER_EPISODE]
        sampled += 1
        for key, width in of_values.items():
            values = episode.real(key)
            parts[key, 0].append(values[steps[steps < len(values)], :width])
        later, is_real = windows.ahead(steps, scales, np.array([episode.length - 1]))
        for key, width in of_deltas.items():
            values = episode.numbers[key][:, :width].astype(np.float64)
            with np.errstate(invalid="ignore", over="ignore"):
                deltas = values[later] - values[steps, None]
            for at, scale in enumerate(scales):
                parts[key, scale].append(deltas[is_real[:, at], at])

    def histograms(key: str, scale: int) -> list[dict[str, Any]]:
        return [histogram(column) for column in np.concatenate(parts[key, scale]).T]

    def named(key: str, rows: Any) -> list[tuple[str, Any]]:
        return list(zip(overview.column_names(key), rows, strict=False))

    if not sampled:
        of_values = of_deltas = {}
    return {
        "sampled": sampled,
        "values": [pair for key in of_values for pair in named(key, histograms(key, 0))],
        "columns": sum(schema.steps[key].size for key in _signal_keys(schema)),
        "scales": list(scales),
        "deltas": [
            pair
            for key in of_deltas
            for pair in named(key, zip(*(histograms(key, scale) for scale in scales), strict=True))
        ],
    }


def _viewed(report: Report) -> Iterator[Episode]:
    """A case of each finding in turn, and then ordinary episodes."""
    turns = itertools.zip_longest(
        *(
            dict.fromkeys(case.episode_id for case in finding.cases)
            for finding in report.findings
            if finding.singles_out
        )
    )
    ids = (number for turn in itertools.islice(turns, _CASES) for number in turn)
    flagged = list(dict.fromkeys(report.places[n] for n in ids if n in report.places))
    flagged = flagged[:_FLAGGED_EPISODES]
    others = spread_over_kept(report.overview, _EPISODES - len(flagged), report.edits)
    ordinary = [(split, int(place)) for split, places in others.items() for place in places]
    for split, place in list(dict.fromkeys(flagged + ordinary))[:_EPISODES]:
        yield from kept_episodes(report.overview, {split: np.array([place])}, report.edits)


def _for_viewer(report: Report, episode: Episode) -> dict[str, Any]:
    schema = report.overview.schema
    marks: list[dict[str, Any]] = [
        {"kind": finding.kind, "step": case.step, "note": case.note}
        for finding in report.findings
        for case in finding.cases
        if case.episode_id == episode.id and finding.singles_out
    ][:_CASES]
    marked = {
        step
        for mark in marks
        if mark["step"] is not None
        for step in (max(0, mark["step"] - episode.start - 1), mark["step"] - episode.start)
    }
    cameras = sorted(key for key in episode.frames if schema.steps[key].dtype == "uint8")[:_CAMERAS]
    pictured = sorted(
        {*evenly(episode.length, _FRAMES_PER_EPISODE // len(cameras) if cameras else 1), *marked}
    )
    steps = sorted({*evenly(episode.length, _PLOTTED_STEPS), *pictured})
    stops = pictured if cameras else steps  # The cursor rests only where it has frames to show.
    plots = []
    for key, width in _shown_columns(schema, _signal_keys(schema), _PLOTTED_COLUMNS).items():
        values = episode.real(key)
        rows = values[[step for step in steps if step < len(values)], :width]
        if key != "reward" or values.any():
            plots.append({"name": key, "width": values.shape[1], "columns": numbers(rows.T)})
    texts = episode.texts.get(language_key(schema) or LANGUAGE_KEYS[0], [])
    said = [shortened(texts[min(step, len(texts) - 1)]) for step in stops] if texts else []
    return {
        "id": episode.id,
        "split": episode.split,
        "source": episode.source,
        "length": episode.length,
        "marks": marks,
        "start": episode.start,
        "steps": [episode.start + step for step in steps],
        "stops": [episode.start + step for step in stops],
        "instructions": [
            [at, text] for at, text in enumerate(said) if not at or text != said[at - 1]
        ],
        "plots": plots,
        "cameras": [
            [key, [_thumbnail(episode.frames[key][at]) for at in stops]] for key in cameras
        ],
    }


def _thumbnail(encoded: np.ndarray) -> str | None:
    if (frame := frames.decode(encoded)) is None:
        return None
    shrink = min(1, _FRAME_SIDE / max(frame.shape[:2]))
    return data_url(
        frames.resize(frame, [max(1, round(shrink * side)) for side in frame.shape[:2]])
    )

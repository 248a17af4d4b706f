"""An inspection as text for a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trackway.inspection.findings import KINDS, Finding, in_steps, name_episodes
from trackway.inspection.overview import Overview
from trackway.text import counted, in_bytes, printable, table

if TYPE_CHECKING:
    from pathlib import Path

    from trackway.data.storage.edits import Edits
    from trackway.inspection.examine import Report

_COLUMNS_SHOWN, _CASES_SHOWN, _SUMMARY_LINES_SHOWN = 16, 3, 10


def describe_overview(overview: Overview) -> str:
    splits = [
        (split, f"{count:,}", str(len(overview.shards[split])), in_bytes(overview.sizes[split]))
        for split, count in overview.episodes.items()
    ]
    parts = [
        printable(f"{overview.folder} ({overview.name}){rate_of(overview)}"),
        table([("split", "episodes", "shards", "size"), *splits]),
    ]
    for title, fields in (
        ("step field", overview.schema.steps),
        ("episode field", overview.schema.episode),
    ):
        rows = [
            (
                key,
                str(field),
                {"none": "", "unsupported": "not read"}.get(field.encoding, field.encoding),
            )
            for key, field in sorted(fields.items())
        ]
        parts += [table([(title, "type", "encoding"), *rows], left=3)] if rows else []
    if rejected := overview.manifest.get("counts", {}).get("rejected"):
        parts.append(f"The conversion set aside {rejected:,}; manifest.json says why.")
    return "\n\n".join(parts)


def rate_of(overview: Overview) -> str:
    fps = overview.description.fps
    return f", {fps:g} fps" if fps else ""


def describe_report(report: Report) -> str:
    lengths = [
        (
            split,
            *(f"{n:,}" for n in (totals["examined"], totals["steps"], *totals["lengths"].values())),
        )
        for split, totals in report.splits().items()
    ]
    heading = f"statistics of {report.measured_split}", "mean", "deviation", "min", "max"
    parts = [
        *filter(None, [describe_edits(report)]),
        table([("split", "examined", "steps", "shortest", "median", "longest"), *lengths]),
        table([heading, *_statistics(report)]),
        *filter(None, [printable(describe_lag(report))]),
        counted(len(report.findings), "finding") + (":" if report.findings else "."),
        *("\n".join(map(printable, _finding(finding))) for finding in report.findings),
    ]
    if report.verified and not report.is_damaged:
        records, indexes = report.verified.values()
        of_indexes = f", and {indexes} {'index' if indexes == 1 else 'indexes'}" * (indexes > 0)
        parts.append(f"Every checksum holds: {counted(records, 'record')}{of_indexes}.")
    return "\n\n".join(parts)


def describe_edits(report: Report) -> str:
    if not (counts := report.edit_counts()):
        return ""
    return (
        f"The edits exclude {counted(counts['excluded'], 'episode')}, reword {counts['reworded']:,}, "
        f"and trim {counts['trimmed']:,} by {counted(counts['trimmed_steps'], 'step')} in all. "
        "This report is of what is left, with steps numbered as they are stored."
    )


def describe_lag(report: Report) -> str:
    if not (lag := report.lag):
        return ""
    first, more = lag["pairs"][0], len(lag["pairs"]) - 1
    way = "follows its commands by" if lag["steps"] >= 0 else "leads its commands by"
    return (
        f"The state usually {way} {in_steps(abs(lag['steps']), report.overview.description.fps)}, "
        f"going by {first['action']} as the {first['command']} of {first['state']}"
        + (f", and {counted(more, 'more pair')}." if more else ".")
    )


def describe_written(path: Path, before: Edits, after: Edits, report: Report) -> Iterator[str]:
    """What `--write-edits` did, and what it left to a person."""
    changed = [(before[n], edit) for n, edit in after.episodes.items() if edit != before[n]]
    excluded = sum(bool(new.exclude) and not old.exclude for old, new in changed)
    trimmed = sum(new.keep != old.keep and not new.exclude for old, new in changed)
    total = sum(report.overview.episodes.values())
    yield (
        f"{path} now excludes {excluded:,} more of {counted(total, 'episode')}, trims {trimmed:,} "
        f"more, and only labels {len(changed) - excluded - trimmed:,}."
        if changed
        else f"{path} needs no new edits."
    )
    for finding in report.findings:
        if finding.kind == "idle_end":
            uncut = [
                case.episode_id
                for case in finding.cases
                if not after[case.episode_id].exclude
                and (after[case.episode_id].keep or (0, None))[1] != (case.step or 0) + 1
            ]
            if uncut:
                yield (
                    f"{counted(len(uncut), 'idle end')} left uncut, to keep a reward, a terminal or "
                    "your own choice. Look for the label `idle_end`."
                )
    kinds = dict.fromkeys(f.kind for f in report.findings if not f.singles_out)
    if kinds:
        yield f"No edit cures what holds for the whole dataset: {', '.join(kinds)}."


def _statistics(report: Report) -> Iterator[tuple[str, ...]]:
    for key, entry in report.statistics.items():
        width = len(entry["mean"])
        for column, label in enumerate(report.overview.column_names(key)[:_COLUMNS_SHOWN]):
            values = (f"{entry[name][column]:.4g}" for name in ("mean", "std", "min", "max"))
            yield label, *values
        if width > _COLUMNS_SHOWN:
            yield f"  and {width - _COLUMNS_SHOWN:,} more in --json", "", "", "", ""


def _finding(finding: Finding) -> Iterator[str]:
    kind = KINDS[finding.kind]
    yield f"[{finding.kind}] {kind.title}" + (f": {finding.field}" if finding.field else "")
    yield from (f"  {line}" for line in finding.summary.splitlines()[:_SUMMARY_LINES_SHOWN])
    if finding.cases:
        yield f"  {name_episodes(finding)}"
    for case in finding.examples(_CASES_SHOWN):
        source = f" ({case.source})" if case.source else ""
        step = "" if case.step is None else f", step {case.step}"
        yield f"    episode {case.episode_id}{source}{step}" + (
            f": {case.note}" if case.note else ""
        )
    yield f"  {kind.remedy}"

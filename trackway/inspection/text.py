"""An inspection as text for a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trackway.inspection.findings import KINDS, Finding, name_episodes
from trackway.inspection.overview import Overview
from trackway.text import counted, in_bytes, printable, table

if TYPE_CHECKING:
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
        table([("split", "examined", "steps", "shortest", "median", "longest"), *lengths]),
        table([heading, *_statistics(report)]),
        counted(len(report.findings), "finding") + (":" if report.findings else "."),
        *("\n".join(map(printable, _finding(finding))) for finding in report.findings),
    ]
    if report.verified and not report.is_damaged:
        records, indexes = report.verified.values()
        of_indexes = f", and {indexes} {'index' if indexes == 1 else 'indexes'}" * (indexes > 0)
        parts.append(f"Every checksum holds: {counted(records, 'record')}{of_indexes}.")
    return "\n\n".join(parts)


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
    for case in finding.telling_cases[:_CASES_SHOWN]:
        source = f" ({case.source})" if case.source else ""
        step = "" if case.step is None else f", step {case.step}"
        yield f"    episode {case.episode_id}{source}{step}" + (
            f": {case.note}" if case.note else ""
        )
    yield f"  {kind.remedy}"

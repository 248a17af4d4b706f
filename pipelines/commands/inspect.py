"""Describe an RLDS dataset, and find what is wrong with it. Its files never change."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trackway import flags
from trackway.config import as_list
from trackway.data.flags import dataset_flag, dataset_name
from trackway.errors import TrackwayError
from trackway.files import AnyPath, atomic_file
from trackway.inspection.findings import KINDS, exclusion_list, is_named
from trackway.text import counted

if TYPE_CHECKING:
    from trackway.data.storage.edits import Edits, EditsFile
    from trackway.inspection.examine import Report


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The kinds of finding are {', '.join(KINDS)}."
    parser.add_argument("dataset", metavar="DATASET", help="its folder, on a disk or in a bucket")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")
    parser.add_argument(
        "--html", metavar="FILE", type=flags.output_file, help="write a page with an episode viewer"
    )
    parser.add_argument("--edits", metavar="FILE", help="inspect the dataset as these leave it")
    parser.add_argument(
        "--write-edits",
        metavar="FILE",
        type=_edits_file,
        help="add the findings to an edits file: trim idle ends, and exclude the rest",
    )
    parser.add_argument(
        "--exclusions",
        metavar="FILE",
        type=flags.output_file,
        help="write the episodes found, for the loader's `exclude`",
    )
    parser.add_argument(
        "--ignore", metavar="NAMES", default="", help="kinds of finding, or fields, to leave out"
    )
    parser.add_argument(
        "--episodes", metavar="N", type=flags.positive_int, help="examine a sample (default: all)"
    )
    parser.add_argument(
        "--verify", action="store_true", help="check every checksum, also past a sample"
    )
    parser.add_argument(
        "--scales", metavar="1,4,16", type=_scales, default=(), help="the page's deltas"
    )


def run(parsed: argparse.Namespace) -> None:
    from trackway.inspection import text
    from trackway.inspection.overview import Overview

    overview = Overview.of(parsed.dataset)
    ignored = _ignored(parsed.ignore, [*overview.schema.steps, *overview.schema.episode])
    total = sum(overview.episodes.values())
    source, target = (getattr(parsed, name, None) for name in ("edits", "write_edits"))
    if (parsed.exclusions or target) and (parsed.episodes or total) < total:
        raise TrackwayError("A list from a sample would miss episodes. Drop --episodes.")
    if not parsed.json:
        print(text.describe_overview(overview), end="\n\n", flush=True)

    from trackway.inspection.examine import examine

    edits, file = _open_edits(source, target, overview.folder, (parsed.html, parsed.exclusions))

    report = examine(overview, parsed.episodes, parsed.verify, ignored, edits)
    print(
        json.dumps(report.as_json(), indent=1) if parsed.json else text.describe_report(report),
        flush=True,
    )
    if parsed.html:
        from trackway.pages.dataset import write_dataset_page

        write_dataset_page(parsed.html, report, parsed.scales)
        print(f"Wrote {parsed.html}", file=sys.stderr)
    if report.is_damaged:
        raise TrackwayError(report.findings[0].summary.splitlines()[0])
    if parsed.exclusions:
        _write_exclusions(parsed.exclusions, exclusion_list(report.findings), total, parsed.dataset)
    if file:
        _write_edits(file, source, report, parsed.dataset)


def _edits_file(text: str) -> str:
    """As text, because a path would lose a bucket's two slashes."""
    flags.output_file(text)
    return text


def _scales(text: str) -> list[int]:
    return sorted({flags.positive_int(part.strip()) for part in text.split(",")})


def _ignored(text: str, fields: list[str]) -> list[str]:
    patterns: list[str] = as_list(text)
    for pattern in patterns:
        if not any(is_named(name, [pattern]) for name in (*KINDS, *fields)):
            raise TrackwayError(
                f"--ignore names '{pattern}', which is no field and no kind of finding. "
                f"The kinds are: {', '.join(KINDS)}."
            )
    return patterns


def _write_exclusions(path: Path, ids: list[int], total: int, dataset: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as file:
        file.write(f"{json.dumps(ids)}\n".encode())
    flag = dataset_flag(dataset_name(dataset), "exclude", path)
    usage = f" To leave them out, train with {flag}" if ids else ""
    print(f"{path} lists {len(ids):,} of {counted(total, 'episode')}.{usage}", file=sys.stderr)


def _open_edits(
    source: str | None, target: str | None, folder: AnyPath, outputs: Sequence[Path | None]
) -> tuple[Edits, EditsFile | None]:
    """Those to apply and the file to write, so that either is refused before the work."""
    from trackway.data.storage.edits import EditsFile, locate_edits, read_edits

    for path in (locate_edits(name, folder) for name in (source, target) if name):
        if isinstance(path, Path) and path.resolve() in [out.resolve() for out in outputs if out]:
            raise TrackwayError(f"{path} is for edits. Give --html or --exclusions another file.")
    if not target:
        return read_edits(source, folder, "--edits"), None
    return read_edits(source or "", folder), EditsFile(locate_edits(target, folder), folder)


def _write_edits(file: EditsFile, source: str | None, report: Report, dataset: str) -> None:
    from trackway.data.storage.edits import locate_edits
    from trackway.inspection import curation, text

    file.reload()  # Somebody may have been editing meanwhile.
    edits = before = file.edits.updated({})  # without entries that say nothing
    applied = locate_edits(source, report.overview.folder) if source else file.path
    if not (isinstance(applied, Path) and applied.resolve() == file.path):
        # What was inspected is what is trained on, so the edits that were applied come along.
        edits = curation.taken_along(report.edits, before)
    edits = curation.with_findings(edits, report.findings, report.active)
    if edits.episodes != before.episodes or not file.path.exists():
        file.save(edits)
    print(*text.describe_written(file.path, before, edits, report), sep="\n", file=sys.stderr)
    if edits.episodes:
        flag = dataset_flag(dataset_name(dataset), "edits", file.path)
        print(f"To apply it, train with {flag}", file=sys.stderr)

"""What can be wrong with a dataset, which episodes show it, and which of them to leave out."""

import dataclasses
import fnmatch
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from trackway.text import counted


class Kind(NamedTuple):
    title: str
    remedy: str
    excludes: bool = True  # whether leaving episodes out cures it
    trims: bool = False  # whether cutting their ends does
    # The share of the readable episodes from which a finding is universal, or None if it never is.
    universal_share: float | None = 1


# These come from how a dataset was recorded, and some of its episodes move too little to show it.
_SYSTEMATIC = 0.8

KINDS = {
    "damaged": Kind(
        "Damaged files",
        "Until they are replaced, the rest of this report is partial.",
        excludes=False,
        universal_share=None,
    ),
    "unreadable": Kind(
        "Records that are not laid out as TFDS writes them",
        "They were not examined. Only the loader's `stream` feed can try to read them.",
        universal_share=None,
    ),
    "non_finite": Kind("Values that are not finite", "Exclude these episodes, or the field."),
    "bad_frame": Kind("Frames that are not images", "Exclude these episodes."),
    "short": Kind(
        "Episodes far shorter than the rest", "They may have been aborted. Exclude them."
    ),
    "duplicate": Kind(
        "Duplicate episodes",
        "Copies count twice in training, and flatter validation. Exclude all but the first of each.",
    ),
    "outlier": Kind("Outliers", "Check the units and the sensor, or normalise with `quantile`."),
    "jump": Kind(
        "Jumps that suggest a missed reset", "Convert again with the episodes' true ends."
    ),
    "timestamp_gap": Kind(
        "Timestamps that skip, repeat or run backwards",
        "Windows count steps, and so reach across these. Trim or exclude the episodes.",
        universal_share=_SYSTEMATIC,
    ),
    "action_equals_state": Kind(
        "Actions that equal the state",
        "A policy would learn to stay where it is. Convert again with the commands, or with the "
        "next state as the action.",
        universal_share=_SYSTEMATIC,
    ),
    "stuck": Kind("A stream that sticks while the rest go on", "Trim or exclude these episodes."),
    "lag": Kind(
        "An odd lag between command and state",
        "The streams are out of step. Exclude these episodes, or align them and convert again.",
        universal_share=_SYSTEMATIC,
    ),
    "black_camera": Kind("Black frames", "Exclude these episodes, or leave the camera out."),
    "frozen_camera": Kind("A frozen camera", "Exclude these episodes, or leave the camera out."),
    "idle_start": Kind(
        "Idle starts",
        "A policy may learn to wait for ever. `--write-edits` trims them.",
        trims=True,
    ),
    "idle_end": Kind(
        "Idle ends",
        "They fill batches with standing still. `--write-edits` trims those that hold no reward.",
        excludes=False,
        trims=True,
    ),
    "blank_instruction": Kind("Blank instructions", "Exclude them if the model reads language."),
    "flags": Kind(
        "Flags that break RLDS's rules",
        "Trackway ends an episode with its record, but other tools may not. Without `is_last` the "
        "last action counts as real; set the dataset's `last_action` to `filler` if it is not.",
        excludes=False,
    ),
    "constant": Kind(
        "Dimensions that hardly vary",
        "Normalising magnifies their noise. Leave them out with the loader's `state` or `action`.",
        excludes=False,
    ),
}


class Sighting(NamedTuple):
    """What a check saw in one episode."""

    kind: str
    field: str | None
    step: int | None
    note: str


class Case(NamedTuple):
    episode_id: int
    split: str
    source: str
    step: int | None
    note: str


@dataclasses.dataclass
class Finding:
    kind: str
    field: str | None
    cases: list[Case] = dataclasses.field(default_factory=list)
    summary: str = ""  # what holds for them all, where the cases' notes do not say it
    is_universal: bool = False  # It describes the dataset, and singles no episode out.
    copies: dict[int, list[int]] = dataclasses.field(default_factory=dict)  # of each duplicated one

    @property
    def episodes(self) -> list[int]:
        return sorted({case.episode_id for case in self.cases})

    @property
    def excludes(self) -> bool:
        return KINDS[self.kind].excludes and not self.is_universal

    @property
    def singles_out(self) -> bool:
        """Whether an edit of each of its episodes would cure it."""
        return self.excludes or KINDS[self.kind].trims

    @property
    def telling_cases(self) -> list[Case]:
        """Those that say more than the list of episodes does."""
        return [
            c for c in self.cases if c.note or c.step is not None or (c.source and self.excludes)
        ]

    def examples(self, most: int) -> list[Case]:
        """Telling cases, each of another episode."""
        firsts: dict[int, Case] = {}
        for case in self.telling_cases:
            firsts.setdefault(case.episode_id, case)
        return list(firsts.values())[:most]

    def matches(self, patterns: Sequence[str]) -> bool:
        return any(is_named(name, patterns) for name in (self.kind, self.field) if name)

    def as_json(self, most_cases: int | None = None) -> dict[str, Any]:
        cases = self.telling_cases if most_cases is None else self.examples(most_cases)
        return {
            "kind": self.kind,
            "field": self.field,
            "title": KINDS[self.kind].title,
            "summary": self.summary,
            "remedy": KINDS[self.kind].remedy,
            "excludes": self.excludes,
            "trims": KINDS[self.kind].trims,
            "episodes": self.episodes,
            "cases": [case._asdict() for case in cases],
        }


def is_named(field: str, patterns: Iterable[str]) -> bool:
    """With or without its group, as in `observation/wrist` and `wrist`."""
    names = [field, field.split("/", 1)[-1]]
    return any(pattern in names or fnmatch.filter(names, pattern) for pattern in patterns)


def exclusion_list(findings: Sequence[Finding]) -> list[int]:
    """Of several duplicates, the first that nothing else is wrong with stays."""
    listed = {
        number
        for finding in findings
        if finding.excludes and not finding.copies
        for number in finding.episodes
    }
    return sorted({*listed, *redundant_copies(findings, listed)})


def redundant_copies(findings: Sequence[Finding], excluded: Collection[int]) -> dict[int, int]:
    """Each duplicate that is left to exclude, with the one that stays."""
    groups = (
        [number for number in (original, *copies) if number not in excluded]
        for finding in findings
        for original, copies in finding.copies.items()
    )
    return {copy: group[0] for group in groups for copy in group[1:]}


def as_ranges(numbers: Sequence[int], most: int = 12) -> str:
    """Ascending numbers as `0-4, 7, 9`."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ", ".join(f"{low}-{high}" if low < high else str(low) for low, high in runs[:most])
    more = sum(high - low + 1 for low, high in runs[most:])
    return f"{text} and {more:,} more" if more else text


def in_steps(steps: float, fps: float | None) -> str:
    """Such as `3.9 steps (0.39 s)`."""
    steps = round(steps, 1) + 0.0  # never -0
    return f"{steps:g} step{'s' * (abs(steps) != 1)}" + (f" ({steps / fps:.3g} s)" if fps else "")


def name_episodes(finding: Finding) -> str:
    """Such as `3 episodes: train 0-1; val 7`."""
    by_split: dict[str, set[int]] = {}
    for case in finding.cases:
        by_split.setdefault(case.split, set()).add(case.episode_id)
    parts = "; ".join(f"{split} {as_ranges(sorted(ids))}" for split, ids in by_split.items())
    return f"{counted(len(finding.episodes), 'episode')}: {parts}" if parts else ""

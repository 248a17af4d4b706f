"""TFDS's language for parts of splits, such as `train[:95%]+test`, read without TFDS."""

import itertools
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from trackway.data.storage.schema import Shard

Listing = Mapping[str, list[Shard]]  # each split's shards

_TERM = re.compile(r"([\w-]+)(?:\[(.*)\])?$")
_BOUND = re.compile(r"(?:(-?[\d_.]+)(%|shard)?)?")
_FORMS = "Write it as TFDS does: train[:95%], train[10:20], train[:2shard], train+test or all."


class BadSplit(ValueError):
    """Its message says what is wrong and what to write, but not in which dataset."""


class Part(NamedTuple):
    """Consecutive episodes of one stored split, counted in file order."""

    split: str
    start: int
    stop: int

    def shared_with(self, other: "Part") -> int:
        shared = min(self.stop, other.stop) - max(self.start, other.start)
        return max(shared, 0) if self.split == other.split else 0


class Term(NamedTuple):
    """One side of a `+`."""

    split: str
    start: float | None = None
    stop: float | None = None
    unit: str = ""  # episodes, or "%" or "shard"

    def part(self, shards: list[Shard]) -> Part:
        counts = [shard.episodes for shard in shards]
        total = sum(counts)

        def place(bound: float | None, is_stop: bool) -> int:
            if bound is None:
                return total if is_stop else 0
            if self.unit == "shard":  # In TFDS a stop of 0 shards is the end.
                return sum(counts[: int(bound) + len(counts) * (is_stop and bound <= 0)])
            # Python rounds a half to the even number, as TFDS does.
            episodes = round(bound * total / 100) if self.unit == "%" else int(bound)
            if abs(episodes) > total:
                raise BadSplit(
                    f"'{self.split}' has only {total} episodes. Keep the bounds within that, or "
                    "give them in percent."
                )
            return episodes + total * (episodes < 0)

        start, stop = place(self.start, False), place(self.stop, True)
        edges = itertools.accumulate(counts, initial=0)
        # TFDS finds a backward slice empty, but inside one shard it reads on to the shard's end.
        if stop < start and not any(stop <= edge <= start for edge in edges):
            raise BadSplit(f"it runs backwards, from episode {start} to {stop}. Swap the bounds.")
        return Part(self.split, start, max(start, stop))


def read_terms(text: str, available: Collection[str]) -> list[Term]:
    if text in available:
        return [Term(text)]
    terms: list[Term] = []
    for piece in re.split(r"\s*\+\s*", text):
        if not (match := _TERM.match(piece)):
            raise BadSplit(f"'{piece}' is neither a name nor a slice. {_FORMS}")
        split, bounds = match.groups()
        if split == "all":
            if bounds is not None:
                raise BadSplit("`all` cannot be sliced. Slice each split, and join them with +.")
            terms += map(Term, available)
        elif split not in available:
            raise BadSplit(f"choose from {', '.join(available)}, or take a slice of one.")
        else:
            terms.append(Term(split) if bounds is None else _sliced(split, bounds))
    return terms


def read_parts(text: str, listed: Listing) -> list[Part]:
    """In the order written. As in TFDS, an episode that is named twice comes twice."""
    parts = [term.part(listed[term.split]) for term in read_terms(text, listed)]
    return [part for part in parts if part.start < part.stop]


def _sliced(split: str, text: str) -> Term:
    malformed = BadSplit(f"[{text}] is not a slice. {_FORMS}")
    matches = [_BOUND.fullmatch(bound) for bound in text.split(":")]
    bounds = [match.groups() for match in matches if match]
    if len(bounds) < len(matches) or len(bounds) > 2 or not text.strip(":"):
        raise malformed
    unit = bounds[0][1] or bounds[-1][1] or ""  # The first that is written holds for both.
    number = float if unit == "%" else int
    try:
        start, *stops = (None if digits is None else number(digits) for digits, _ in bounds)
    except ValueError:
        raise malformed from None
    if not stops and (unit != "shard" or start is None):
        raise malformed
    stop = stops[0] if stops else (start or 0) + 1
    if unit == "%" and max(abs(start or 0), abs(stop or 0)) > 100:
        raise BadSplit(f"[{text}] goes past 100%. Keep the bounds between -100% and 100%.")
    return Term(split, start, stop, unit)

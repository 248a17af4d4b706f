"""Runs the checks of `trackway inspect` in a process of its own, which takes no time from requests."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator

import numpy as np

from trackway.errors import MachineFailure, TrackwayError, run_command
from trackway.inspection.checks import content_digest
from trackway.inspection.curation import active_steps
from trackway.inspection.examine import calibrated_checks
from trackway.inspection.findings import Sighting
from trackway.inspection.overview import Overview
from trackway.inspection.reading import Episode, EpisodeReader, Unread, language_key
from trackway.viewer.catalogue import Examined
from trackway.viewer.summaries import Summary

_SECONDS_AT_ONCE, _EPISODES_AT_ONCE = 0.3, 256
_NICENESS = 5


class Examiner:
    """Making one reads a sample of the dataset, to learn what is usual in it."""

    def __init__(self, path: str) -> None:
        overview = Overview.of(path)
        self._schema, self._reader = overview.schema, EpisodeReader(overview)
        self._checks = calibrated_checks(overview, ())
        # Without it, each call would find its place in the shard from the shard's start.
        self._unfinished: dict[tuple[str, range], Iterator[Examined]] = {}

    def examine(self, split: str, places: range) -> list[Examined]:
        """The first of these places, which lie in one shard, and as many more as a moment allows."""
        episodes = self._unfinished.pop((split, places), None) or self._each(split, places)
        done, deadline = [], time.monotonic() + _SECONDS_AT_ONCE
        for episode in itertools.islice(episodes, min(len(places), _EPISODES_AT_ONCE)):
            done.append(episode)
            if time.monotonic() > deadline:
                break
        if rest := places[len(done) :]:
            self._unfinished = {(split, rest): episodes}
        return done

    def close(self) -> None:
        self._unfinished = {}

    def _each(self, split: str, places: range) -> Iterator[Examined]:
        for place, episode in self._reader.read(split, np.array(places)):
            if isinstance(episode, Unread):
                first, unread = place, episode
                if place != places.start:
                    break
                yield _lost(unread, 0)
            else:
                yield self._examined(episode)
            places = places[1:]
        # Damage between records hides all that follow it.
        yield from (_lost(unread, place - first) for place in places)

    def _examined(self, episode: Episode) -> Examined:
        sightings, digest = self._checks.look(episode), content_digest(self._schema, episode)
        active = active_steps(episode, sightings)
        return Examined(
            Summary.of(episode.id, episode.length, language_key(self._schema), episode.texts),
            sightings,
            digest.hex() if digest else None,
            None if active is None else (active.start, active.stop),
        )


class ExaminerProcess:
    """As `Examiner`. The process ends when this is closed, or when its parent dies."""

    def __init__(self, path: str) -> None:
        command = sys.executable, "-P", "-m", __name__, path
        pipe = subprocess.PIPE
        # In a group of its own, it does not get the terminal's Ctrl-C.
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, process_group=0)
        os.setpriority(os.PRIO_PROCESS, self._process.pid, os.nice(0) + _NICENESS)

    def examine(self, split: str, places: range) -> list[Examined]:
        assert self._process.stdin and self._process.stdout
        request = json.dumps([split, places.start, places.stop]) + "\n"
        with contextlib.suppress(BrokenPipeError):  # The reply is then missing too.
            os.write(self._process.stdin.fileno(), request.encode())
        if not (line := self._process.stdout.readline()).endswith(b"\n"):
            raise MachineFailure(
                f"The process that examines episodes ended with status {self._process.wait()}. "
                "The terminal may say why."
            )
        if isinstance(reply := json.loads(line), str):
            raise TrackwayError(reply)
        return [
            Examined(Summary(*summary), [Sighting(*values) for values in sightings], *rest)
            for summary, sightings, *rest in reply
        ]

    def close(self) -> None:
        with self._process:
            self._process.kill()


def _lost(unread: Unread, offset: int) -> Examined:
    number = unread.ids[offset] if offset < len(unread.ids) else None
    return Examined(Summary(number, None), [Sighting(unread.kind, None, None, unread.reason)])


def _answer_requests(path: str) -> None:
    """Each line of JSON gets one back: the episodes, or the text of an error."""
    examiner = None
    for line in sys.stdin:
        split, start, stop = json.loads(line)
        try:
            examiner = examiner or Examiner(path)
            reply: object = examiner.examine(split, range(start, stop))
        except (TrackwayError, OSError) as error:
            reply = str(error)
        print(json.dumps(reply, default=int), flush=True)  # A step may be one of NumPy's integers.


if __name__ == "__main__":
    run_command(lambda: _answer_requests(sys.argv[1]))

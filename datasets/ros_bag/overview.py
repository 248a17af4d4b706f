"""For a command that lacks its topics or its rate: what the recording holds, and flags that work."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator

from pipelines.sources import BadSource
from pipelines.sources.outcomes import IncompleteRequest
from pipelines.sources.reader import Request
from trackway.text import table

from . import images
from .definitions import Decoder
from .fields import Choice
from .holding import Presence
from .options import BagOptions
from .part import LATEST, SECOND
from .recording import Recording
from .streams import Camera, Numbers
from .timeline import Timeline

_COMMAND = re.compile(r"command|cmd|action|target|setpoint|control(?!ler)|joint_trajectory", re.I)
_HOUSEKEEPING = re.compile(
    r"/(Log|Clock|ParameterEvent|DiagnosticArray|CameraInfo|TFMessage|String)$"
)
_STATES = ("JointState", "Odometry", "PoseStamped", "Pose", "LaserScan", "Imu")
_USUAL_FPS, _MOST_FPS, _MOST_TRIED = 10, 30, 4


def incomplete(
    name: str, recording: Recording, request: Request, options: BagOptions
) -> IncompleteRequest:
    rates = {topic: _rate(recording, topic) for topic in recording.topics}
    rows = [("Topic", "Type", "Messages", "Hz")] + [
        (
            topic,
            known.type.replace("/msg/", "/"),
            f"{recording.counts[topic]:,}",
            _rounded(rates[topic]),
        )
        for topic, known in recording.topics.items()
    ]
    contents = (
        f"{name} lasts {(recording.end - recording.start) / SECOND:.1f} s.\n\n{table(rows, left=2)}"
    )
    contents += "".join(f"\n\n{reason}." for reason in _undefined(recording, options))
    if request.observation:
        fps = _suitable_fps(Choice(recording, request, options), rates)
        reason = (
            f"A bag has no steps of its own. Give the rate to sample it at, such as --fps {fps}."
        )
        return IncompleteRequest(reason, contents, ["--fps", str(fps)])
    reason = "Name the topics to store with --observation and --action, and their rate with --fps."
    return IncompleteRequest(reason, contents, _suggestion(recording, request, options, rates))


def _undefined(recording: Recording, options: BagOptions) -> Iterator[str]:
    """Why a likely command cannot be suggested."""
    for topic in filter(_COMMAND.search, recording.topics):
        if recording.counts[topic]:
            try:
                Decoder(recording.topics[topic], options.definitions)
            except BadSource as error:
                yield str(error)


def _rate(recording: Recording, topic: str) -> float:
    presence = Presence(LATEST)
    for times, _ in itertools.islice(recording.index(topic), 2):
        presence.add(times)
    return SECOND / presence.interval if presence.interval else 0


def _rounded(rate: float) -> str:
    return f"{float(f'{rate:.3g}'):g}" if rate else ""


def _suitable_fps(choice: Choice, rates: dict[str, float]) -> int:
    """That of the slowest topic that keeps coming."""
    steady = [rates[stream.topic] for stream in choice.paths if rates[stream.topic] > 0.9]
    return min(round(min(steady, default=_USUAL_FPS)), _MOST_FPS)


def _suggestion(
    recording: Recording, request: Request, options: BagOptions, rates: dict[str, float]
) -> list[str]:
    """The most likely choice that gives an episode."""

    def rank(topic: str) -> tuple[int, int]:
        kind = recording.topics[topic].type.rpartition("/")[2]
        return _STATES.index(kind) if kind in _STATES else len(_STATES), -recording.counts[topic]

    types = {t: k.type for t, k in recording.topics.items() if recording.counts[t] and "," not in t}
    topics = sorted((t for t in types if not _HOUSEKEEPING.search(types[t])), key=rank)
    cameras = [t for t in topics if types[t] in (images.RAW, images.COMPRESSED)]
    # One camera is often recorded both raw and compressed.
    views = [t for t in cameras if f"{t}/compressed" not in cameras]
    commands = sorted(filter(_COMMAND.search, topics), key=lambda topic: -recording.counts[topic])
    commands = [t for t in commands if t not in cameras][:_MOST_TRIED]
    states = [t for t in topics if t not in (*cameras, *commands)][:_MOST_TRIED]
    observations = [(state, *views) for state in states] + [tuple(views)] * (not states)
    observations += [(topic,) for topic in (*states, *views, *commands)]
    actions = [request.action] if request.action else [*((topic,) for topic in commands), ()]
    for action, observation in itertools.product(actions, dict.fromkeys(observations)):
        with contextlib.suppress(BadSource):
            trial = dataclasses.replace(request, observation=observation, action=action)
            choice = Choice(recording, trial, options)
            fps = request.fps or _suitable_fps(choice, rates)
            timeline = Timeline(recording, choice, fps, options)
            if _first_step_is_sound(choice, timeline):
                flags = {
                    "--fps": f"{fps:g}",
                    "--observation": ",".join(observation),
                    "--action": ",".join(action),
                }
                return [word for flag, value in flags.items() if value for word in (flag, value)]
    return []


def _first_step_is_sound(choice: Choice, timeline: Timeline) -> bool:
    grid = timeline.grid(timeline.episodes[0])[:1]
    for stream, paths in choice.paths.items():
        if isinstance(stream, Camera):
            list(stream.read(grid).read())
        elif isinstance(stream, Numbers):
            columns, _ = stream.read(grid, paths)
            if not all(abs(columns[path][0]) < float("inf") for path in paths):
                return False
    return True

"""Turns the topics and parts that the settings name into fields, with names for their values."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pipelines.sources import BadSource
from pipelines.sources.reader import Request
from trackway.text import first_few

from .layouts import TRAJECTORY
from .options import BagOptions
from .recording import Recording
from .repairs import LASER_SCAN
from .streams import Numbers, Stream, Text, open_stream

# A whole topic of these types gives the first of these parts that it has.
_MAIN_PARTS = {
    "sensor_msgs/msg/JointState": ("position", "velocity", "effort"),
    TRAJECTORY: ("positions", "velocities", "accelerations", "effort"),
    LASER_SCAN: ("ranges",),
}
# Stored only when named. A policy would learn the time of day from a counter.
_BOOKKEEPING = re.compile(
    r"(^|/)(\w*covariance|seq|sequence(_\w+)?|(\w+_)?(time_?)?stamp(_\w+)?)(/|$)"
)
_TOPICS_SHOWN = 30


class Field(NamedTuple):
    """What one stored field, or one part of the action, takes from a topic."""

    role: str  # the setting that names it
    name: str  # as stored
    source: str  # as the bag has it
    stream: Stream
    paths: tuple[str, ...]  # of its numbers

    @property
    def value_names(self) -> list[str] | None:
        if not isinstance(self.stream, Numbers):
            return None
        values = [self.stream.values[path] for path in self.paths]
        joints = [value.joint for value in values if value.joint]
        if len(set(joints)) == len(values):
            return joints
        if len(values) > 1 and values[0].array and len({value.array for value in values}) == 1:
            return None
        if self.paths == ("data",):
            return [self.stream.topic.strip("/").replace("/", ".")]
        return [path.replace("/", ".") for path in self.paths]


class Choice:
    """The `fields` that a request names in a recording."""

    def __init__(self, recording: Recording, request: Request, options: BagOptions) -> None:
        self._recording, self._options, self._exclude = recording, options, request.exclude
        self._streams: dict[tuple[str, bool], Stream] = {}
        self._idle = set(request.exclude) - {"timestamp", "language_instruction"}
        self.fields: list[Field] = []
        for role in ("observation", "action", "keep"):
            for pattern in getattr(request, role):
                for stream, node, paths in self._resolve(pattern, role):
                    self._add(role, stream, node, paths)
        if len(texts := [f.source for f in self.fields if _is_instruction(f)]) > 1:
            raise BadSource(
                f"{texts[0]} and {texts[1]} are both text, and there is one instruction. "
                "Name the other under `keep`"
            )
        if all(field.role != "observation" or _is_instruction(field) for field in self.fields):
            raise BadSource(
                "It has no observation. Name a topic of numbers or images with --observation"
            )

    @property
    def instruction(self) -> Field | None:
        return next(filter(_is_instruction, self.fields), None)

    @property
    def paths(self) -> dict[Stream, list[str]]:
        """The streams in use, and the numbers that are taken from each."""
        paths: dict[Stream, list[str]] = {}
        for field in self.fields:
            paths.setdefault(field.stream, []).extend(field.paths)
        return paths

    @property
    def warnings(self) -> list[str]:
        known = [*self._recording.topics, *self.not_stored]
        idle = [p for p in sorted(self._idle) if not any(_fits(name, p) for name in known)]
        warnings = [f"`exclude` names '{pattern}', which it does not have." for pattern in idle]
        observed = {f.source for f in self.fields if f.role == "observation"}
        if not self._options.action_lead:
            warnings += [
                f"{f.source} is both observed and the action, so a policy would learn to stand still. "
                "To take the action from later, set the option `action_lead`."
                for f in self.fields
                if f.role == "action" and f.source in observed
            ]
        return warnings + [warning for stream in self.paths for warning in stream.warnings]

    @property
    def quantities(self) -> dict[str, str]:
        """What each whole topic gave, where that depends on the arrays that this recording fills."""
        return {
            f"quantity in {field.source}": field.paths[0].partition("/")[0]
            for field in self.fields
            if field.stream.type in _MAIN_PARTS and field.source == field.stream.topic
        }

    @property
    def not_stored(self) -> list[str]:
        names = []
        for topic in self._recording.topics:
            streams = {s: paths for s, paths in self.paths.items() if s.topic == topic}
            if not streams:
                names.append(topic)
            elif isinstance(stream := next(iter(streams)), Numbers):
                taken = {
                    node for paths in streams.values() for path in paths for node in _nodes(path)
                }
                for path in [*stream.values, *stream.unmeasured]:
                    if node := next((node for node in _nodes(path) if node not in taken), None):
                        array = node == path and path in stream.values and stream.values[path].array
                        names.append(f"the rest of {topic}/{array}" if array else f"{topic}/{node}")
        return [*dict.fromkeys(names), *self._recording.attachments]

    def _resolve(self, pattern: str, role: str) -> list[tuple[Stream, str, list[str]]]:
        """Whole topics if any match, and else parts of topics."""
        recording, is_glob = self._recording, bool(re.search(r"[*?[]", pattern))
        if topics := matching_topics(recording, pattern, role):
            streams = [self._stream(topic, role) for topic in topics if not self._excludes(topic)]
            wholes = [(s, "", _main_paths(s) if isinstance(s, Numbers) else []) for s in streams]
            for stream, _, paths in wholes:
                if isinstance(stream, Numbers) and not paths:
                    raise BadSource(
                        f"{stream.topic} holds no numbers to store. Choose another topic"
                    )
            return wholes
        stems = list(_nodes(_plain(pattern)))[:-1]
        owners = [
            t for t in recording.topics if recording.counts[t] and any(_fits(t, s) for s in stems)
        ]
        parts: list[tuple[Stream, str, list[str]]] = []
        advice = None
        for topic in sorted(owners, key=len, reverse=not is_glob):
            try:
                stream = self._stream(topic, role)
            except BadSource:
                if any(_plain(topic) == stem for stem in stems):
                    raise
                continue  # A glob reaches many topics that nobody asked for.
            if isinstance(stream, Numbers):
                parts += [(stream, *part) for part in _parts(stream, pattern, is_glob).items()]
                advice = advice or _describe_parts(stream)
        if parts:
            return parts
        if advice and len(owners) == 1:
            raise BadSource(
                f"`{role}` names '{pattern}', which matches no part of {owners[0]}. {advice}"
            )
        raise unknown_topic(recording, pattern, role)

    def _add(self, role: str, stream: Stream, node: str, paths: list[str]) -> None:
        source = f"{stream.topic}/{node}" if node else stream.topic
        name = re.sub(r"\W+", "_", source, flags=re.ASCII).strip("_") or "state"
        if self._excludes(source) or self._excludes(name):
            return
        earlier = [f for f in self.fields if f.stream is stream and role in (f.role, "keep")]
        if isinstance(stream, Numbers):
            taken = {path for field in earlier for path in field.paths}
            paths = [p for p in paths if p not in taken and not self._excludes_value(stream, p)]
            if not paths:
                return
        elif role == "action":
            raise BadSource(
                f"{source} holds {stream.type}, and actions are numbers. Choose another topic"
            )
        elif earlier:
            return
        name = source if role == "action" else name  # The manifest lists the action by its sources.
        while any(field.name == name for field in self.fields):
            name += "_2"
        self.fields.append(Field(role, name, source, stream, tuple(paths)))

    def _stream(self, topic: str, role: str) -> Stream:
        key = topic, role == "action"
        if key not in self._streams:
            self._streams[key] = open_stream(self._recording, topic, self._options, key[1])
        return self._streams[key]

    def _excludes(self, name: str) -> bool:
        patterns = {pattern for pattern in self._exclude if _fits(name, pattern)}
        self._idle -= patterns
        return bool(patterns)

    def _excludes_value(self, stream: Numbers, path: str) -> bool:
        nodes = [*_nodes(path), *filter(None, [stream.values[path].joint])] if self._exclude else []
        return any(self._excludes(f"{stream.topic}/{node}") for node in nodes)


def matching_topics(recording: Recording, pattern: str, setting: str) -> list[str]:
    """Those that match and have messages: as typed, or else as a glob that ignores case."""
    tests: tuple[Callable[[str], bool], ...] = (
        lambda topic: topic == pattern,
        lambda topic: topic.strip("/") == pattern.strip("/"),
        lambda topic: _fits(topic, pattern),
    )
    topics = next(filter(None, (list(filter(test, recording.topics)) for test in tests)), [])
    if topics and not any(recording.counts[topic] for topic in topics):
        raise BadSource(
            f"`{setting}` names {topics[0]}, which has no messages. Choose another topic"
        )
    return [topic for topic in topics if recording.counts[topic]]


def unknown_topic(recording: Recording, pattern: str, setting: str) -> BadSource:
    topics = [topic for topic in recording.topics if recording.counts[topic]]
    return BadSource(
        f"`{setting}` names '{pattern}', which matches no topic. Choose from: {_some(topics)}"
    )


def _is_instruction(field: Field) -> bool:
    return isinstance(field.stream, Text) and field.role == "observation"


def _main_paths(stream: Numbers) -> list[str]:
    for part in _MAIN_PARTS.get(stream.type, ()):
        if paths := [path for path in stream.values if path.startswith(f"{part}/")]:
            return paths
    return [path for path in stream.values if not _BOOKKEEPING.search(path)]


def _parts(stream: Numbers, pattern: str, is_glob: bool) -> dict[str, list[str]]:
    """The outermost parts that match, with their numbers. A joint's name alone is a part too."""
    parts: dict[str, list[str]] = {}
    for path in stream.values:
        node = next((n for n in _nodes(path) if _fits(f"{stream.topic}/{n}", pattern)), None)
        if node is not None and not _BOOKKEEPING.search(path.removeprefix(node)):
            # The single values that a glob picks from one part stay together.
            parts.setdefault(
                node.rpartition("/")[0] if is_glob and node == path else node, []
            ).append(path)
    for path in [] if parts else _main_paths(stream):
        if (joint := stream.values[path].joint) and _fits(f"{stream.topic}/{joint}", pattern):
            parts.setdefault("" if is_glob else joint, []).append(path)
    return parts


def _describe_parts(stream: Numbers) -> str:
    parts = (v.array or path.removesuffix(f"/{v.joint}") for path, v in stream.values.items())
    joints = _some(value.joint for value in stream.values.values() if value.joint)
    return f"Its parts are: {_some(parts) or 'none'}" + f". Its joints are: {joints}" * bool(joints)


def _some(names: Iterable[str]) -> str:
    return first_few(list(dict.fromkeys(names)), _TOPICS_SHOWN)


def _nodes(path: str) -> Iterator[str]:
    """a, a/b and a/b/c, for a/b/c."""
    return (path[: end.start()] for end in re.finditer("/|$", path))


def _plain(name: str) -> str:
    return re.sub(r"[./]+", "/", name.strip().lower()).strip("/")


def _fits(name: str, pattern: str) -> bool:
    name, pattern = _plain(name), _plain(pattern)
    return (
        name == pattern
        or fnmatch.fnmatchcase(f"/{name}", pattern)
        or fnmatch.fnmatchcase(name, pattern)
    )

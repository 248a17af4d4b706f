"""Writes docs/api.md from the docstrings. griffe reads the source, so nothing is imported."""

import functools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import griffe

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/api.md"

# Every public name, by task, with the page of docs/ that is its guide.
TASKS: dict[str, dict[str, str]] = {
    "Convert, index and export": {
        "pipelines.conversion.convert": "converting.md",
        "pipelines.conversion.rehearse": "scaling.md",
        "pipelines.conversion.rehearsal.Estimate": "scaling.md",
        "pipelines.indexing.index": "indexing.md",
        "pipelines.indexing.Indexed": "indexing.md",
        "pipelines.export.export": "exporting.md",
        "pipelines.export.Exported": "exporting.md",
    },
    "Load and mix": {
        "trackway.load": "loading.md",
        "trackway.DataConfig": "loader-settings.md",
        "trackway.data.config.DatasetConfig": "loader-settings.md",
        "trackway.Loader": "loading.md",
        "trackway.open_x": "open-x.md",
        "trackway.episodes": "episodes.md",
    },
    "Feed a training loop": {
        "pipelines.batches": "own-loop.md",
        "pipelines.feed": "feeds.md",
        "pipelines.open_data": "feeds.md",
        "train.common.device_feed.DeviceFeed": "own-loop.md",
    },
    "Act on a robot": {
        "trackway.load_policy": "policies.md",
        "trackway.Policy": "policies.md",
        "trackway.load_processor": "own-model.md",
        "trackway.Processor": "own-model.md",
    },
    "Serve a policy": {
        "trackway.serving.server.PolicyServer": "serving.md",
        "trackway.serving.client.Client": "serving.md",
        "trackway.serving.client.RealTimeClient": "serving.md",
    },
    "Read your own format": {
        f"pipelines.sources.{name}": "own-format.md"
        for name in (
            "Reader",
            "Entry",
            "Episode",
            "Frames",
            "Numbers",
            "BadSource",
            "natural_order",
        )
    },
    "Add a network or a goal sampler": {
        "trackway.register_encoder": "extending.md",
        "trackway.register_head": "extending.md",
        "trackway.register_network": "extending.md",
        "trackway.register_goal_sampler": "extending.md",
        "trackway.SampleRows": "extending.md",
    },
    "Read from another store": {
        f"trackway.{kind}Store": "extending.md"
        for kind in ("Shard", "Mmap", "Bucket", "Fsspec", "Cached")
    },
    "Handle errors": {"trackway.TrackwayError": ""},
}
GUIDES = {name: guide for names in TASKS.values() for name, guide in names.items()}

OPENING = """\
<!-- `make reference` writes this page from the docstrings. Edit those, and not this file. -->

# Python API

This page lists every public name. `help()` shows the same text. The packages are typed, and
`trackway.__version__` is the release. Other modules are internal, but
[a released name keeps working](development.md#renaming-or-moving).
"""
CONVENTIONS = """\
In shapes, B is the batch size, S the width of the state and A that of the action. T counts the steps of a
chunk or of an episode, and D is the width of one field. H, W and C are a frame's height, width and channels.

A test runs every example, with these files:

| Path | Holds |
|---|---|
| `demos.hdf5` | 10 episodes of 20 steps: a `state` `[3]`, an action `[2]` and a `wrist` frame `[32, 32, 3]` |
| `data/demos`, `s3://lab/demos` | That file, converted with `--fps 20 --val-fraction 0.2` |
| `data/open_x` | Two small datasets in the schemas of Open X-Embodiment |
| `runs/first` | A policy cloned from the states of `data/demos`, with `n_obs` 2 and `n_action` 4 |
"""
_WIDTH = 100
_TITLES = {"parameters": "Arguments", "attributes": "Attributes", "raises": "Raises"}


class Name(NamedTuple):
    """A public name, or a method of one."""

    path: str
    source: Any  # as griffe has read it

    @property
    def sections(self) -> list[Any]:
        docstring = self.source.docstring
        options: Any = {"warnings": False, "returns_multiple_items": False}
        return docstring.parse("google", **options) if docstring else []

    @property
    def parameters(self) -> list[Any]:
        """A class has those of its constructor."""
        if self.source.is_class and "NamedTuple" in map(str, self.source.bases):
            fields = (member for member in self.source.members.values() if member.is_attribute)
            return [
                griffe.Parameter(f.name, annotation=f.annotation, default=f.value) for f in fields
            ]
        return [p for p in self.source.parameters if p.name not in ("self", "cls")]

    @property
    def members(self) -> list["Name"]:
        """A class's public attributes, properties, methods and inner classes."""
        members = self.source.members if self.source.is_class else {}
        return [
            Name(f"{self.source.name}.{name}", member)
            for name, member in members.items()
            if not name.startswith("_")
        ]


@functools.cache
def public_names() -> dict[str, Name]:
    loader = griffe.GriffeLoader(search_paths=[ROOT], allow_inspection=False)
    for package in ("trackway", "pipelines", "train"):
        loader.load(package, try_relative_path=False)
    found = {path: loader.modules_collection[path] for path in GUIDES}
    return {path: Name(path, it.final_target if it.is_alias else it) for path, it in found.items()}


def render() -> str:
    names = public_names()
    contents = ["| To | Use |", "|---|---|"]
    for task, paths in TASKS.items():
        links = (f"[`{names[path].source.name}`](#{_anchor(path)})" for path in paths)
        contents.append(f"| {task} | {', '.join(links)} |")
    blocks = [OPENING, "\n".join(contents), CONVENTIONS]
    for task, paths in TASKS.items():
        blocks.append(f"## {task}")
        for path in paths:
            blocks += _entry(names[path])
    return "\n\n".join(block.strip("\n") for block in blocks) + "\n"


def _entry(name: Name) -> Iterator[str]:
    yield f"### `{name.path}`"
    yield from _signature(name)
    # An attribute with a docstring of its own, such as a property, joins those that the class lists.
    attributes = [
        _item(member.source.name, member.source.docstring.value)
        for member in name.members
        if member.source.docstring and not member.source.is_function
    ]
    yield from _sections(name, attributes)
    if guide := GUIDES[name.path]:
        title = (PAGE.parent / guide).read_text().partition("\n")[0].removeprefix("# ")
        yield f"Guide: [{title}]({guide})"
    for method in (member for member in name.members if member.source.is_function):
        yield f"#### `{method.path}`"
        yield from _signature(method)
        yield from _sections(method, [])


def _signature(name: Name) -> Iterator[str]:
    source, parts = name.source, []
    if source.is_class and not name.parameters:
        return
    for parameter in name.parameters:
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in parts:
            parts.append("*")
        default = "" if parameter.default is None else f" = {_default(parameter.default)}"
        parts.append(f"{parameter.name}: {_plain(parameter.annotation)}{default}")
    result = "" if source.is_class else f" -> {_plain(source.returns)}"
    line = f"{source.name}({', '.join(parts)}){result}"
    if len(line) > _WIDTH - 12:
        line = "\n".join([f"{source.name}(", *(f"    {part}," for part in parts), f"){result}"])
    # Not `python`, which marks the examples that tests/test_docs.py runs.
    yield f"```py\n{line}\n```"


def _plain(annotation: Any) -> str:
    """Without the validators that `Annotated` adds to a type."""
    if isinstance(annotation, griffe.ExprBinOp):
        return f"{_plain(annotation.left)} {annotation.operator} {_plain(annotation.right)}"
    if str(annotation).startswith("Annotated["):
        return str(annotation.slice.elements[0])
    return str(annotation)


def _default(value: Any) -> str:
    return "{}" if str(value) == "dict()" else str(value)


def _sections(name: Name, more_attributes: list[str]) -> Iterator[str]:
    parts: dict[str, list[str]] = {}
    for section in name.sections:
        kind, value = section.kind.value, section.value
        if kind == "text":
            yield _prose(value)
        elif kind in _TITLES:
            parts[_TITLES[kind]] = [
                _item(str(it.annotation if kind == "raises" else it.name), it.description)
                for it in value
            ]
        elif kind in ("returns", "yields"):
            parts[kind.capitalize()] = [_prose(value[0].description)]
        elif kind == "examples":
            pieces = (f"```pycon\n{text}\n```" if ">>>" in text else text for _, text in value)
            parts["Example"] = ["\n\n".join(pieces)]
        else:
            raise ValueError(f"The page has no place for the section '{kind}' of {name.path}.")
    if more_attributes:
        parts.setdefault("Attributes", []).extend(more_attributes)
    for title in sorted(parts, key=lambda title: title == "Example"):
        yield f"**{title}**"
        yield "\n".join(parts[title])


def _item(name: str, text: str) -> str:
    return _prose(f"- **`{name}`**: {' '.join(text.split())}")


def _prose(text: str) -> str:
    """Each paragraph or list item on one line, with the public names in it as links."""
    text = re.sub(r"(?<=\S)\n *(?=\S)(?!- )", " ", textwrap.dedent(text))
    anchors = _anchors()
    return re.sub(
        r"`([\w.]+)`",
        lambda code: f"[{code[0]}](#{anchors[code[1]]})" if code[1] in anchors else code[0],
        text,
    )


@functools.cache
def _anchors() -> dict[str, str]:
    """Of the names that mean one thing: full paths, classes and their methods."""
    anchors = {}
    for path, name in public_names().items():
        anchors[path] = _anchor(path)
        if name.source.is_class:
            anchors[name.source.name] = _anchor(path)
        anchors |= {m.path: _anchor(m.path) for m in name.members if m.source.is_function}
    return anchors


def _anchor(path: str) -> str:
    return path.lower().replace(".", "")


if __name__ == "__main__":
    PAGE.write_text(render())

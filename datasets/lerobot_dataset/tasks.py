"""Each row's task. The rows number it, and meta/episodes lists it a second time."""

import collections
import functools
from typing import Any

import pyarrow as pa

from pipelines.sources import BadSource

from . import files
from .meta import Listed, Meta
from .rows import scalars

_REMEDY = "pass --config.options.tasks=episodes"


class Tasks:
    def __init__(self, meta: Meta, prefers_listed: bool) -> None:
        self._meta, self._prefers_listed = meta, prefers_listed
        self._name = "meta/tasks.parquet" if meta.is_v3 else "meta/tasks.jsonl"

    def of(self, episode: Listed, rows: pa.Table, warnings: list[str]) -> str | list[str] | None:
        listed, where = _texts(episode.get("tasks")), self._meta.episodes_name
        if self._prefers_listed and len(listed) == 1:
            return listed[0]
        if (column := scalars(rows, "task_index")) is None:
            if len(listed) > 1:
                warnings.append(
                    "It lists several tasks, and its rows name none. The first is stored"
                )
            return listed[0] if listed else None
        numbers, texts = column.tolist(), {}
        for number in dict.fromkeys(numbers):
            choices = self._table.get(number, [])
            if len(choices) > 1:  # Tables that were joined without renumbering.
                choices = [text for text in choices if text in listed]
            if len(choices) != 1:
                raise BadSource(
                    f"{self._name} has no single task for its rows' task_index {number}. "
                    f"Repair that file, or {_REMEDY} to use the task in {where}"
                )
            texts[number] = choices[0]
        if listed and (others := [text for text in texts.values() if text not in listed]):
            warnings.append(
                f"Its rows' task is '{others[0]}', which is stored, and {where} lists '{listed[0]}'. "
                f"To store the listed task, {_REMEDY}"
            )
        return texts[numbers[0]] if len(texts) == 1 else [texts[number] for number in numbers]

    @functools.cached_property
    def _table(self) -> dict[int, list[str]]:
        path = self._meta.root / self._name
        if self._meta.is_v3:
            columns = files.table(path).to_pydict()
            numbers = columns.pop("task_index", None)
            # The text is the pandas index, under the name `task` or under none.
            named = [key for key in ("task", "__index_level_0__", *columns) if key in columns]
            texts = [key for key in named if any(isinstance(v, str) for v in columns[key])] or named
            if not texts:
                raise BadSource(f"{self._name} has no text. Repair it, or {_REMEDY}")
            values = columns[texts[0]]
            pairs = list(zip(numbers or range(len(values)), values, strict=True))
        else:
            pairs = [(row.get("task_index"), row.get("task")) for row in files.json_lines(path)]
        table = collections.defaultdict(list)
        for number, text in dict.fromkeys((_number(n), _text(text)) for n, text in pairs):
            table[number].append(text)
        return dict(table)


def _number(index: Any) -> Any:
    return int(index) if isinstance(index, str) and index.strip().isdecimal() else index


def _text(task: Any) -> str:
    return "" if task is None else str(task)


def _texts(tasks: Any) -> list[str]:
    if tasks is None:
        return []
    return list(dict.fromkeys(map(_text, tasks if isinstance(tasks, list) else [tasks])))

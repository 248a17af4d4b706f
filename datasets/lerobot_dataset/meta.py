"""What meta/ says: the features, the episodes, their splits, and where their files lie."""

import collections
import functools
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any

import pydantic

from pipelines.sources import BadSource
from pipelines.sources.exported import HAS_FINAL_STEP, LAYOUT_FILE, LAYOUT_VERSION, Layout
from trackway.config import parse
from trackway.files import AnyPath, read_json
from trackway.text import first_few

from . import files

Listed = dict[str, Any]  # an episode's row in meta/episodes

# What is read, or else computed afresh.
_USUAL_FILES = re.compile(
    r"(info|trackway|(\w+_)?stats)\.jsonl?|(episodes|tasks)\.(jsonl|parquet)|episodes/.*"
)
_USUAL_KEYS = re.compile(
    r"episode_index|tasks|length|dataset_(from|to)_index|__index_level_0__|(data|videos|meta)/.*"
)


class _Feature(pydantic.BaseModel, extra="allow"):
    dtype: str
    shape: list[int | None] | int | None = None


class _Info(pydantic.BaseModel):
    codebase_version: str
    features: dict[str, _Feature]
    data_path: str
    fps: pydantic.FiniteFloat | None = None
    chunks_size: int | None = None
    total_episodes: int | None = None


class _Listed(pydantic.BaseModel):
    episode_index: int
    length: int | None = None


class Meta:
    def __init__(self, root: AnyPath) -> None:
        self.root = root
        self.info = read_json(files.check(root / "meta/info.json"))
        version = str(self.info.get("codebase_version", ""))
        if version and not version.startswith(("v2.", "v3.")):
            raise BadSource(f"It is LeRobot '{version}'. Upgrade it to v2.0, v2.1 or v3.0")
        self.info |= _checked(_Info, self.info, "meta/info.json")
        self.is_v3 = version.startswith("v3.")
        self.features: dict[str, dict[str, Any]] = self.info["features"]
        self.fps = self.info["fps"] or None
        self.episodes_name = "meta/episodes" if self.is_v3 else "meta/episodes.jsonl"

    @functools.cached_property
    def layout(self) -> Layout | None:
        """Where `trackway export` put each field, if it wrote the dataset."""
        path = self.root / LAYOUT_FILE
        return parse(Layout, read_json(path, LAYOUT_VERSION)) if path.exists() else None

    @functools.cached_property
    def episodes(self) -> dict[int, Listed]:
        return dict(sorted({row["episode_index"]: row for row in self._rows}.items()))

    @functools.cached_property
    def _rows(self) -> list[Listed]:
        path = self.root / self.episodes_name
        rows = list(self._parquet_rows(path)) if self.is_v3 else files.json_lines(path)
        if not rows:
            raise BadSource(
                f"{self.episodes_name} lists no episodes. Copy or download it again. "
                "A recording that was killed before it finished also leaves none"
            )
        return [row | _checked(_Listed, row, self.episodes_name) for row in rows]

    @staticmethod
    def _parquet_rows(folder: AnyPath) -> Iterator[Listed]:
        for name in files.visible(folder, ".parquet"):
            with files.parquet(folder / name) as file:
                keys = [key for key in file.schema_arrow.names if not key.startswith("stats/")]
                yield from file.read(keys).to_pylist()

    @functools.cached_property
    def splits(self) -> dict[str, range]:
        splits = {}
        for name, span in (self.info.get("splits") or {}).items():
            if not (ends := re.fullmatch(r" *(\d*) *: *(\d*) *", str(span))):
                raise BadSource(
                    f"meta/info.json gives the split '{name}' as {span!r}. "
                    'Give its first episode and the one after its last, such as "0:50"'
                )
            name = "val" if name in ("valid", "validation") and not self.layout else name
            splits[name] = range(int(ends[1] or 0), int(ends[2] or max(self.episodes) + 1))
        return splits

    def splits_of(self, number: int) -> list[str]:
        return [name for name, span in self.splits.items() if number in span] or ["train"]

    def disagreements(self) -> Iterator[str]:
        counts = collections.Counter(row["episode_index"] for row in self._rows)
        if twice := [number for number, count in counts.items() if count > 1]:
            yield f"{self.episodes_name} repeats {some(twice)}. The last row of each is used."
        if (total := self.info.get("total_episodes") or 0) > len(self.episodes):
            yield (
                f"meta/info.json counts {total} episodes, and {self.episodes_name} lists "
                f"{len(self.episodes)}. Only those are stored."
            )
        if shared := [number for number in self.episodes if len(self.splits_of(number)) > 1]:
            yield f"meta/info.json puts {some(shared)} in several splits. The first is used."

    def data_file(self, episode: Listed) -> str:
        return self._locate("data_path", episode, "data")

    def video_file(self, episode: Listed, key: str) -> AnyPath:
        name = self._locate("video_path", episode, f"videos/{key}", video_key=key)
        path = self.root / name
        if path.exists():
            return path
        # In v2 the file's own name says whose it is, whatever chunk it lies in.
        if not self.is_v3 and (moved := self._videos.get((key, path.name))):
            return self.root / "videos" / moved
        raise BadSource(f"Its video {path} is missing. Copy it again, or pass --exclude {key}")

    @functools.cached_property
    def _videos(self) -> dict[tuple[str, ...], str]:
        return {tuple(name.split("/")[-2:]): name for name in files.visible(self.root / "videos")}

    def _locate(self, template: str, episode: Listed, prefix: str, **more: str) -> str:
        if not (text := self.info.get(template)):
            raise BadSource(f"meta/info.json has no `{template}`. Restore that file")
        if self.is_v3:
            parts = {
                k: int(self.value(episode, f"{prefix}/{k}")) for k in ("chunk_index", "file_index")
            }
        else:
            number = episode["episode_index"]
            chunk = number // (self.info.get("chunks_size") or 1000)
            parts = {"episode_index": number, "episode_chunk": chunk}
            # Some writers put the episode in the template where they mean its chunk.
            text = text.replace("chunk-{episode_index", "chunk-{episode_chunk")
        return posixpath.normpath(text.format(**parts, **more))

    def value(self, episode: Listed, key: str) -> float:
        value = episode.get(key)
        if value is None or value != value:  # pandas writes NaN for an absent number
            raise BadSource(
                f"{self.episodes_name} gives it no `{key}`. Repair that, or remove the episode"
            )
        return value

    @functools.cached_property
    def not_stored(self) -> list[str]:
        """The episodes' own attributes, other files in meta/, and cameras that are not declared."""
        restored = {HAS_FINAL_STEP, *self.layout.episode} if self.layout else ()
        keys = dict.fromkeys(key for row in self._rows for key in row if key not in restored)
        names = [f"`{k}` in {self.episodes_name}" for k in keys if not _USUAL_KEYS.fullmatch(k)]
        others = files.visible(self.root / "meta")
        names += [f"meta/{name}" for name in others if not _USUAL_FILES.fullmatch(name)]
        folders = _folders(self.root / "videos")
        chunks = [folder for folder in folders if folder.name.startswith("chunk-")]
        cameras = {f.name for f in (_folders(chunks[0]) if chunks else folders)}
        cameras -= {key.split("/")[0] for key in self.features}
        return names + [f"the videos of {name}" for name in sorted(cameras)]


def some(numbers: Iterable[int]) -> str:
    """Episodes, for a message."""
    ordered = [str(number) for number in sorted(numbers)]
    return f"episode{'s' * (len(ordered) > 1)} {first_few(ordered, 5)}"


def _checked(model: type[pydantic.BaseModel], values: dict[str, Any], file: str) -> dict[str, Any]:
    try:
        return model.model_validate(values).model_dump()
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        raise BadSource(f"{file} has no sound `{key}` ({fault['msg']}). Repair that file") from None


def _folders(parent: AnyPath) -> list[AnyPath]:
    children: list[Any] = sorted(parent.iterdir(), key=str) if parent.exists() else []
    return [child for child in children if not child.name.startswith(".") and child.is_dir()]

"""Which episodes have an instruction, for `require_language`."""

import numpy as np

from trackway.cache import cached
from trackway.data.config import DatasetConfig
from trackway.data.fields.instructions import Instruction, find_instruction
from trackway.data.storage.ranges import counting
from trackway.data.storage.schema import Schema
from trackway.data.storage.shards import StoredSplit
from trackway.errors import TrackwayError
from trackway.files import AnyPath

_EPISODES_AT_ONCE = 2048


def required_instruction(config: DatasetConfig, schema: Schema, folder: AnyPath) -> Instruction:
    try:
        instruction = find_instruction(config, schema)
    except TrackwayError as error:
        raise TrackwayError(f"{folder}: {error}") from None
    if instruction is None or instruction.key is None:
        raise TrackwayError(
            f"`require_language` finds no stored instruction in {folder}. Name its field with "
            "`language`, or drop the setting."
        )
    return instruction


def labelled(
    stored: StoredSplit, rows: np.ndarray, config: DatasetConfig, among: np.ndarray | None = None
) -> np.ndarray:
    """For each of these episodes, whether any of its steps has text.

    The answer is kept for all that they are `among`, which by default is the whole split.
    """
    instruction = required_instruction(config, stored.schema, stored.folder)
    episodes = np.arange(len(stored.lengths)) if among is None else np.unique(among)

    def blank_episodes() -> list[int]:
        blank = []
        for first in range(0, len(episodes), _EPISODES_AT_ONCE):
            some = episodes[first : first + _EPISODES_AT_ONCE]
            # The first step nearly always settles it.
            for counts in (np.minimum(stored.lengths, 1), stored.lengths):
                some = some[~_has_text(stored, instruction, some, counts[some])]
            blank += some.tolist()
        return blank

    key: list[object] = ["require_language", stored.fingerprint, instruction.name]
    if among is not None:
        key.append(episodes.tolist())
    return ~np.isin(rows, cached("filters", key, blank_episodes))


def _has_text(
    stored: StoredSplit, instruction: Instruction, episodes: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Whether there is any in the first `counts` steps of each episode."""
    key, owners, steps = (
        instruction.key or "",
        episodes.repeat(counts),
        counting(0 * counts, counts),
    )
    if not len(owners):
        return np.zeros(len(episodes), bool)
    has_steps = counts > 0
    _hold = stored.hold({key: (episodes[has_steps], 0 * counts[has_steps], counts[has_steps] - 1)})
    if instruction.is_coded:
        has_text = stored.numbers(key, owners, steps[:, None])[:, 0, 0] != 0
    else:
        has_text = np.array([len(text) > 0 for text in stored.strings(key, owners, steps)])
    return np.isin(episodes, owners[has_text])

"""Which episodes have an instruction, for `require_language`."""

import numpy as np

from trackway.cache import cached
from trackway.data.config import DatasetConfig
from trackway.data.fields.instructions import Instruction, find_instruction
from trackway.data.sampling.edited import EditedSplit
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
    stored: StoredSplit,
    edited: EditedSplit,
    rows: np.ndarray,
    config: DatasetConfig,
    among: np.ndarray | None = None,
) -> np.ndarray:
    """For each of these episodes, whether any of its steps has text.

    The answer is kept for all that they are `among`, which by default is the whole split.
    """
    instruction = required_instruction(config, edited.schema, stored.folder)
    episodes = np.arange(len(stored.lengths)) if among is None else np.unique(among)

    def blank_episodes() -> list[int]:
        blank = []
        for first in range(0, len(episodes), _EPISODES_AT_ONCE):
            some = episodes[first : first + _EPISODES_AT_ONCE]
            # The first step nearly always settles it.
            for counts in (np.minimum(edited.lengths, 1), edited.lengths):
                some = some[
                    ~_has_text(stored, instruction, some, edited.firsts[some], counts[some])
                ]
            blank += some.tolist()
        return blank

    key: list[object] = ["require_language", stored.fingerprint, instruction.name]
    if edited.trims:
        key.append(list(edited.trims.items()))
    if among is not None:
        key.append(episodes.tolist())
    blank = set(cached("filters", key, blank_episodes)) - edited.instructions.keys()
    blank |= {row for row, text in edited.instructions.items() if not text}
    return ~np.isin(rows, list(blank))


def _has_text(
    stored: StoredSplit,
    instruction: Instruction,
    episodes: np.ndarray,
    firsts: np.ndarray,
    counts: np.ndarray,
) -> np.ndarray:
    """Whether there is any in `counts` steps from `firsts` of each episode."""
    key, owners, steps = instruction.key or "", episodes.repeat(counts), counting(firsts, counts)
    if not len(owners) or key not in stored.schema.fields:
        return np.zeros(len(episodes), bool)
    window = np.stack([episodes, firsts, firsts + counts - 1])[:, counts > 0]
    _hold = stored.hold({key: tuple(window)})
    if instruction.is_coded:
        has_text = stored.numbers(key, owners, steps[:, None])[:, 0, 0] != 0
    else:
        has_text = np.array([len(text) > 0 for text in stored.strings(key, owners, steps)])
    return np.isin(episodes, owners[has_text])

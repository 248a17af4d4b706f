"""Which of a dataset's episodes `split` and `val_split` name."""

from collections.abc import Iterable

from trackway.data.config import DatasetConfig
from trackway.errors import TrackwayError


def choose_splits(name: str, config: DatasetConfig, available: Iterable[str]) -> dict[str, str]:
    """Map "train", and "val" where there is one, to the dataset's own splits."""
    available = list(available)
    splits = {"train": config.split}
    usual = next((s for s in ("val", "validation") if s in available and s != config.split), None)
    if val_split := config.val_split or usual:
        splits["val"] = val_split
    for split in splits.values():
        if split not in available:
            raise TrackwayError(
                f"Dataset '{name}' has no split '{split}'. Set `split` or `val_split` to one of: "
                f"{', '.join(available)}."
            )
    return splits

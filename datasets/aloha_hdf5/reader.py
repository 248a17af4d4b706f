"""ALOHA and ACT HDF5: one episode in each file, with raw frames or zero-padded JPEGs."""

from collections.abc import Iterator

import h5py

from pipelines.sources import BadSource, Episode, Frames, hdf5
from pipelines.sources.flat import group
from pipelines.sources.notes import annotate


class AlohaReader(hdf5.Hdf5Reader):
    def recognises(self) -> bool:
        return "action" in self.file and "observations/qpos" in self.file

    def read(self, name: str) -> Episode:
        if not self.recognises():
            raise BadSource("It lacks `action` or `observations/qpos`. Remove it")
        arrays, notes = hdf5.contents(self.file)
        notes.pop("compress", None)
        arrays.pop("compress_len", None)  # Its rows follow a camera order that is not stored.
        observation, source_names = {}, {}
        for field, key in group(arrays, "observations").items():
            array, short = arrays.pop(key), field.removeprefix("images/")
            is_compressed = short != field and array.ndim <= 2
            observation[short] = _jpegs(array) if is_compressed else array
            source_names[short] = key
        action = {key: arrays.pop(key) for key in ("action", "base_action") if key in arrays}
        episode = Episode(observation, action, extra=arrays, source_names=source_names)
        return annotate(episode, notes, self.request, of_joints=("action",))


def _jpegs(rows: h5py.Dataset) -> Frames:
    def read() -> Iterator[bytes]:
        # A JPEG ends in FF D9, so every trailing zero is padding.
        return (bytes(rows[step]).rstrip(b"\0") for step in range(len(rows)))

    # The stock writers hand RGB arrays to OpenCV's BGR encoder; others do not.
    return Frames(len(rows), read, unknown_color_order=True)

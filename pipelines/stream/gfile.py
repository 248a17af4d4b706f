"""The few path operations that reading a dataset's metadata needs, through `tf.io.gfile`."""

import dataclasses
import posixpath

from pipelines.stream.arrays import tf


@dataclasses.dataclass(frozen=True, order=True)
class GfilePath:
    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "GfilePath":
        return GfilePath(posixpath.join(self.text, name))

    @property
    def parent(self) -> "GfilePath":
        return GfilePath(posixpath.dirname(self.text))

    def exists(self) -> bool:
        return tf.io.gfile.exists(self.text)

    def is_dir(self) -> bool:
        return tf.io.gfile.isdir(self.text)

    def glob(self, pattern: str) -> list["GfilePath"]:
        if "*" not in pattern:
            return [self / pattern] if (self / pattern).exists() else []
        return [GfilePath(found) for found in tf.io.gfile.glob(str(self / pattern))]

    def read_bytes(self) -> bytes:
        if not self.exists():
            raise FileNotFoundError(self.text)
        with tf.io.gfile.GFile(self.text, "rb") as file:
            return file.read()

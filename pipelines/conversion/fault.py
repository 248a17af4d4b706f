"""What is wrong with a file or an episode, and where."""

from dataclasses import dataclass

from trackway.config import Config


@dataclass(frozen=True)
class Fault(Config):
    file: str
    episode: str | None  # None if the whole file cannot be read
    field: str | None
    reason: str

    def __str__(self) -> str:
        episode = f", episode {self.episode}" if self.episode is not None else ""
        field = f", field '{self.field}'" if self.field else ""
        return f"{self.file}{episode}{field}: {self.reason}."

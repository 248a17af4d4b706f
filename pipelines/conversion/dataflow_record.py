"""The file in OUT that says that a Dataflow job may still be running. It needs no Beam."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator

from pipelines.conversion.output import read_if_present, remove_all
from trackway.config import Config, parse
from trackway.errors import TrackwayError
from trackway.files import AnyPath, NewerFormat, check_version, make_folder, write_json

_VERSION = 1
_CONSOLE = "https://console.cloud.google.com/dataflow/jobs"


@dataclasses.dataclass(frozen=True)
class DataflowJob(Config):
    """Enough to find a job again.

    Attributes:
        name: Dataflow lets only one job of a name run at a time.
        project: The Google Cloud project.
        region: The region whose service runs the job.
        launched: When the submission began, in seconds since 1970. It tells two launches apart.
        id: None until Dataflow has answered the submission.
        anonymous_endpoint: The service, if it took the job without credentials.
    """

    name: str
    project: str
    region: str
    launched: float
    id: str | None = None
    anonymous_endpoint: str | None = None

    @property
    def url(self) -> str:
        """The job's page in the console or, until it has an id, the project's list of jobs."""
        page = f"/{self.region}/{self.id}" if self.id else ""
        return f"{_CONSOLE}{page}?project={self.project}"

    def __str__(self) -> str:
        return f"Dataflow job {self.id or self.name} ({self.url})"


class JobRecord:
    """Reads, writes and removes the record. Any failure is a `TrackwayError`.

    Args:
        path: The file, or None to record nothing.
    """

    def __init__(self, path: AnyPath | None) -> None:
        self.path = path

    def read(self) -> DataflowJob | None:
        """The recorded job, or None if there is none, from a single read."""
        if self.path is None:
            return None
        with self._failing("read"):
            if (text := read_if_present(self.path)) is None:
                return None
        try:
            content = dict(json.loads(text))
            check_version(self.path, content.pop("format_version", None), _VERSION)
            return parse(DataflowJob, content)
        except NewerFormat:
            raise
        except (ValueError, TypeError):
            raise TrackwayError(
                f"{self.path} is damaged, and a Dataflow job may still be writing beside it. "
                f"Delete it once {_CONSOLE} shows none."
            ) from None

    def write(self, job: DataflowJob) -> None:
        """Record `job` in place of any other."""
        if self.path is None:
            return
        with self._failing("written"):
            make_folder(self.path.parent)
            write_json(self.path, dataclasses.asdict(job), _VERSION)

    def remove(self, job: DataflowJob) -> None:
        """Forget `job`, unless a later launch has put its own job there."""
        if self.path is not None and (now := self.read()) and now.launched == job.launched:
            with self._failing("removed"):
                remove_all([self.path])

    @contextlib.contextmanager
    def _failing(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each store's client has its own kinds.
            raise TrackwayError(
                f"{self.path}, where a running job is recorded, cannot be {action} ({error}). "
                "Check your access to that folder, and repeat the command."
            ) from None

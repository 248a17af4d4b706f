"""Asks Dataflow about a job.

Beam's client retries for ten minutes whatever the question, and cannot find a pending job by name.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import google.auth
from apache_beam.internal.gcp.auth import get_service_credentials
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions
from apache_beam.runners.dataflow.internal.apiclient import DataflowJobAlreadyExistsError
from google.api_core import exceptions
from google.api_core.retry import Retry
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.cloud import dataflow

from pipelines.conversion.dataflow_record import DataflowJob
from trackway.errors import TrackwayError
from trackway.text import one_line

ENDED = ("done", "failed", "cancelled", "updated", "drained")

# For how many seconds a failing request is repeated: while a user waits, and while a job runs.
_BRIEFLY, _PATIENTLY = 20.0, 600.0
_FIRST_DELAY = 1.0
_REQUEST_SECONDS = 30
_LOG_IN = "run `gcloud auth application-default login`"


class NoAnswer(TrackwayError):
    """Dataflow could not be asked, or refused. The message is the cause alone."""


class Service:
    """The Dataflow service that has, or will have, a job. Every failure is a `NoAnswer`.

    Args:
        job: The job. Its record is never trusted to say where credentials are sent.
        options: This command's own, for the credentials and the endpoint.
    """

    def __init__(self, job: DataflowJob, options: PipelineOptions) -> None:
        cloud = options.view_as(GoogleCloudOptions)
        endpoint = job.anonymous_endpoint or cloud.dataflow_endpoint
        is_anonymous = job.anonymous_endpoint or cloud.no_auth
        settings: dict[str, Any] = {
            "credentials": AnonymousCredentials() if is_anonymous else _credentials(options),
            "client_options": {"api_endpoint": endpoint.rstrip("/")} if endpoint else None,
            "transport": "rest",
        }
        self._jobs = dataflow.JobsV1Beta3Client(**settings)
        self._messages = dataflow.MessagesV1Beta3Client(**settings)
        self._place = {"project_id": job.project, "location": job.region}

    def find_running(self, job: DataflowJob) -> DataflowJob | None:
        """`job` with the id of the job of its name that has not ended, if there is one."""
        with _asking(_BRIEFLY, is_listing=True) as how:
            for listed in self._jobs.list_jobs({**self._place, "name": job.name}, **how):
                if listed.name == job.name and _state_of(listed) not in ENDED:
                    return dataclasses.replace(job, id=listed.id)
        return None

    def state(self, job: DataflowJob, patiently: bool = False) -> str:
        """Such as "pending", "running" or one of `ENDED`. `patiently` outlasts a short outage."""
        with _asking(_PATIENTLY if patiently else _BRIEFLY) as how:
            return _state_of(self._jobs.get_job({**self._place, "job_id": job.id}, **how))

    def cancel(self, job: DataflowJob) -> None:
        """Ask for the job to be cancelled, which takes a while."""
        change = {"job_id": job.id, "job": {"requested_state": "JOB_STATE_CANCELLED"}}
        with _asking(_BRIEFLY) as how:
            self._jobs.update_job({**self._place, **change}, **how)

    def failure(self, job: DataflowJob) -> str | None:
        """The most telling error in the job's log, in one line."""
        request = {**self._place, "job_id": job.id, "minimum_importance": "JOB_MESSAGE_ERROR"}
        with _asking(_BRIEFLY) as how:
            texts = [m.message_text for m in self._messages.list_job_messages(request, **how)]
        # A worker's exception says more than the "Workflow failed" that follows it.
        texts.sort(key=lambda text: "Traceback" not in text)
        return one_line(texts[0]) if texts else None


def was_refused(error: BaseException) -> bool:
    """Whether Dataflow answered a submission with a plain no, so that it created no job."""
    return isinstance(error, exceptions.ClientError) and error.code not in (408, 409, 499)


def is_name_taken(error: BaseException) -> bool:
    """Whether a submission failed because another launcher's job has the same name."""
    return isinstance(error, exceptions.Conflict | DataflowJobAlreadyExistsError)


def _state_of(job: Any) -> str:
    # A state that is newer than the client arrives as a bare number.
    name = getattr(job.current_state, "name", "unknown")
    return name.removeprefix("JOB_STATE_").lower().replace("_", " ")


def _credentials(options: PipelineOptions) -> Any:
    try:  # Beam would try for half a minute, and then go on without any.
        google.auth.default()
    except DefaultCredentialsError as error:
        raise NoAnswer(f"no Google credentials: {one_line(str(error))}; {_LOG_IN}") from None
    if (credentials := get_service_credentials(options)) is None:
        raise NoAnswer(f"no Google credentials; {_LOG_IN}")
    return credentials.get_google_auth_credentials()


@contextlib.contextmanager
def _asking(seconds: float, is_listing: bool = False) -> Iterator[dict[str, Any]]:
    def may_pass(error: Exception) -> bool:
        if isinstance(error, exceptions.NotFound):  # Dataflow says so of a job that is very new.
            return not is_listing
        passing = exceptions.ServerError, exceptions.TooManyRequests, TransportError, OSError
        return isinstance(error, passing)

    retry = Retry(may_pass, initial=_FIRST_DELAY, maximum=30, timeout=seconds)
    try:
        yield {"retry": retry, "timeout": _REQUEST_SECONDS}
    except (exceptions.GoogleAPIError, GoogleAuthError, OSError, ValueError) as error:
        cause = error.cause if isinstance(error, exceptions.RetryError) else error
        is_stale = isinstance(cause, GoogleAuthError) and not isinstance(cause, TransportError)
        raise NoAnswer(one_line(str(cause)) + f"; {_LOG_IN}" * is_stale) from None

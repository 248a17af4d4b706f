"""Submits a job to Dataflow and sees it to its end.

A job outlives its launcher, so it is recorded in OUT from before its submission until it is known
to have ended. A repeated command waits for it, and so neither disturbs it nor starts a second.
"""

import contextlib
import dataclasses
import logging
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions

from pipelines.conversion.dataflow_record import DataflowJob, JobRecord
from pipelines.conversion.dataflow_service import (
    ENDED,
    NoAnswer,
    Service,
    is_name_taken,
    was_refused,
)
from trackway.errors import TrackwayError
from trackway.files import fingerprint
from trackway.text import one_line

log = logging.getLogger("trackway.dataflow")

_POLL_SECONDS = 5.0
# A job that has no id yet may still appear for this long: its launcher may be uploading.
_SUBMISSION_SECONDS = 60.0


def await_job(job: DataflowJob, options: PipelineOptions) -> None:
    """Wait until a job that an earlier command submitted is not running. Ctrl-C leaves it alone.

    Args:
        job: The job, as it was recorded.
        options: This command's own, for the credentials.

    Raises:
        NoAnswer: The job's state cannot be learnt.
    """
    service = Service(job, options)
    try:
        if (running := job if job.id else _await_creation(service, job)) is None:
            log.info("An earlier command's %s is not running.", job)
            return
        job = running
        if (state := service.state(job)) not in ENDED:
            log.info("An earlier command's %s is %s. Waiting for it to end.", job, state)
            state = _await_end(service, job)
        log.info("An earlier command's %s has ended: %s.", job, state)
    except KeyboardInterrupt:
        log.warning("%s", _goes_on(job))
        raise


def run_job(
    start: Callable[[], Any], runner: Any, options: PipelineOptions, record: JobRecord
) -> None:
    """Submit a job and wait for it. Ctrl-C cancels it.

    Args:
        start: Builds the pipeline from `options`, runs it on `runner`, and returns Beam's result.
        runner: A `DataflowRunner`.
        options: From `prepare_options`. They are given a job name if they have none.
        record: Holds the job for as long as it may be running.

    Raises:
        TrackwayError: The job was refused, failed or was cancelled, or contact was lost.
    """
    job = _name_job(options.view_as(GoogleCloudOptions), record)
    service = _connect(job, options, record)
    vars(runner).pop("job", None)  # `_was_sent` must not see an earlier one.
    record.write(job)
    try:
        job = _submit(start, runner, service, job, record)
        log.info("Submitted %s. Ctrl-C cancels it.", job)
        _add_id(record, job)
        state = _await_end(service, job)
    except KeyboardInterrupt:
        if job.id or _was_sent(runner):
            _cancel(service, job, record)
        else:
            record.remove(job)
        raise
    except NoAnswer as error:
        raise TrackwayError(
            f"Lost contact with {job}, which may still be running ({error}). Repeat the command "
            f"to wait for it. To stop it, {_how_to_cancel(job)}."
        ) from None
    record.remove(job)
    if state != "done":
        raise TrackwayError(_explain_end(service, job, state))


def _default_name(record: JobRecord) -> str:
    """It follows OUT, so Dataflow itself refuses the second of two simultaneous launches."""
    return f"trackway-{fingerprint(str(record.path or uuid.uuid4()))}"


def _name_job(cloud: GoogleCloudOptions, record: JobRecord) -> DataflowJob:
    cloud.job_name = cloud.job_name or _default_name(record)
    endpoint = (cloud.no_auth and cloud.dataflow_endpoint) or None
    return DataflowJob(cloud.job_name, cloud.project, cloud.region, time.time(), None, endpoint)


def _connect(job: DataflowJob, options: PipelineOptions, record: JobRecord) -> Service:
    """Afterwards, a running job of this name is ours to follow and to cancel."""
    try:
        service = Service(job, options)
        namesake = service.find_running(job)
    except NoAnswer as error:
        raise TrackwayError(
            f"Dataflow cannot be used in the project {job.project} ({error}), so nothing was "
            "submitted. Check --project, --region, your access and the network."
        ) from None
    if namesake is None:
        return service
    if job.name == _default_name(record):  # Its record was deleted.
        record.write(namesake)
        raise TrackwayError(
            f"{namesake} is already at work here. Repeat the command to wait for it."
        )
    raise TrackwayError(
        f"{namesake} is already running as {job.name}. Wait for it, or pass another --job_name."
    )


def _submit(
    start: Callable[[], Any], runner: Any, service: Service, job: DataflowJob, record: JobRecord
) -> DataflowJob:
    try:
        with _without_beams_tracebacks():
            return dataclasses.replace(job, id=start().job_id())
    except Exception as error:  # Staging runs pip, a build and Storage's client.
        cause = one_line(error)
        if not _was_sent(runner) or was_refused(error):
            record.remove(job)
            raise TrackwayError(
                f"No job was created on Dataflow ({cause}), so none is at {job.url}. "
                "Correct that, and repeat the command."
            ) from None
        is_anothers = is_name_taken(error)
    with contextlib.suppress(NoAnswer):
        if not is_anothers and (created := service.find_running(job)):  # Only the answer was lost.
            return created
    raise TrackwayError(
        f"The submission of {job} failed ({cause}), but a job of that name may be running. "
        "Repeat the command, which waits for it if so."
    )


def _was_sent(runner: Any) -> bool:
    """Beam describes the job's environment once all is staged, just before it sends the request."""
    return hasattr(runner, "job") and "environment" in runner.job.proto


def _add_id(record: JobRecord, job: DataflowJob) -> None:
    with contextlib.suppress(TrackwayError):  # The name that is recorded finds the job too.
        record.write(job)


def _await_creation(service: Service, job: DataflowJob) -> DataflowJob | None:
    # Another machine's clock may be ahead.
    deadline = min(job.launched, time.time()) + _SUBMISSION_SECONDS
    if (running := service.find_running(job)) is None and time.time() < deadline:
        log.info("%s was being submitted a moment ago. Waiting to see whether it starts.", job)
    while running is None and time.time() < deadline:
        time.sleep(_POLL_SECONDS)
        running = service.find_running(job)
    return running


def _await_end(service: Service, job: DataflowJob) -> str:
    while (state := service.state(job, patiently=True)) not in ENDED:
        time.sleep(_POLL_SECONDS)
    return state


def _cancel(service: Service, job: DataflowJob, record: JobRecord) -> None:
    """It waits, because the workers write until they stop and the caller may delete OUT."""
    try:
        log.warning("Cancelling %s. This can take minutes; Ctrl-C again stops waiting.", job)
        if (running := job if job.id else _await_creation(service, job)) is None:
            log.warning("%s has not started.", job)
            return  # The record stays, since the request may yet arrive.
        job = running
        try:
            service.cancel(job)
        except NoAnswer:
            if service.state(job) not in (*ENDED, "cancelling"):
                raise
    except (NoAnswer, KeyboardInterrupt) as error:
        log.warning("The cancellation failed (%s). %s", str(error) or "Ctrl-C", _goes_on(job))
        return
    try:
        state = _await_end(service, job)
    except (NoAnswer, KeyboardInterrupt):
        log.warning("%s is still being cancelled. A repeated command waits for that.", job)
        return
    record.remove(job)
    log.warning("%s is %s. The tasks that it finished are kept.", job, state)


def _goes_on(job: DataflowJob) -> str:
    return f"{job} goes on, and a repeated command waits for it. To stop it, {_how_to_cancel(job)}."


def _how_to_cancel(job: DataflowJob) -> str:
    if job.id is None:
        return "cancel it on that page"
    return (
        f"run `gcloud dataflow jobs cancel {job.id} --project={job.project} --region={job.region}`"
    )


def _explain_end(service: Service, job: DataflowJob, state: str) -> str:
    if state != "failed":
        return f"{job} was {state}. Repeat the command to resume."
    cause = None
    with contextlib.suppress(NoAnswer):
        cause = service.failure(job)
    return (
        f"{job} failed ({cause or 'it has logged no cause yet'}). That page has its logs. "
        "Remove the cause, and repeat the command to resume."
    )


@contextlib.contextmanager
def _without_beams_tracebacks() -> Iterator[None]:
    """Beam logs a traceback for each retry, and twice logs the error that it then raises."""

    def shorten(entry: logging.LogRecord) -> bool:
        message = entry.getMessage().partition("Traceback for above")[0]
        entry.msg, entry.args = message.strip(), ()
        return entry.levelno < logging.ERROR

    names = "apache_beam.utils.retry", "apache_beam.runners.dataflow.internal.apiclient"
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, names):
            logger.addFilter(shorten)
            stack.callback(logger.removeFilter, shorten)
        yield

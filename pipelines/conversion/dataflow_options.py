"""Checks Dataflow's options before anything is written, and keeps a dry run off the network.

Beam's own check looks up buckets, creates one if none is named, and may run `gcloud`.
"""

import logging
import os
from typing import Any
from urllib.parse import urlparse

from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    TestOptions,
    WorkerOptions,
)
from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator

from trackway.buckets import is_remote
from trackway.errors import TrackwayError

log = logging.getLogger("trackway.dataflow")


class _Validator(PipelineOptionsValidator):
    """Without a runner, it makes no call, and `validate` leaves out the cloud's options."""

    def validate_endpoint_url(self, endpoint_url: str) -> bool:
        return _is_local(endpoint_url) or super().validate_endpoint_url(endpoint_url)


def _is_local(endpoint: str | None) -> bool:
    """For such a service Beam takes any port, stages into any folder and creates no bucket."""
    return urlparse(endpoint or "").netloc.startswith("localhost")


def prepare_options(options: PipelineOptions, runner: Any, workers: int | None) -> None:
    """Complete `options` in place, and refuse what a submission would.

    Args:
        options: The launch's own copy.
        runner: A `DataflowRunner`.
        workers: The user's `--workers`, which becomes `max_num_workers`.

    Raises:
        TrackwayError: An option is missing, malformed or at odds with another.
    """
    cloud, setup = options.view_as(GoogleCloudOptions), options.view_as(SetupOptions)
    is_dry_run = options.view_as(TestOptions).dry_run
    for flag in ("template_location", "update"):
        if getattr(cloud, flag):
            raise TrackwayError(f"Trackway submits a new job and waits for it. Drop --{flag}.")
    if workers is not None:
        _limit_workers(options.view_as(WorkerOptions), workers)
    if setup.setup_file:  # Beam changes into its folder before it uses the path.
        setup.setup_file = os.path.abspath(setup.setup_file)

    validator = _Validator(options, None)
    mistakes = [*validator.validate_cloud_options(cloud), *validator.validate()]
    mistakes += _settle_locations(cloud, validator)
    cloud.region = cloud.region or os.environ.get("CLOUDSDK_COMPUTE_REGION")
    if not (cloud.region or is_dry_run or mistakes):
        cloud.region = runner.get_default_gcp_region()
        mistakes += ["Missing required option: region"] * (not cloud.region)
    elif not cloud.region:
        mistakes.append("Missing required option: region (gcloud was not asked for its default)")
    if mistakes:
        causes = " ".join(f"{mistake.rstrip('.')}." for mistake in dict.fromkeys(mistakes))
        raise TrackwayError(
            f"Dataflow would refuse these options. {causes} docs/scaling.md has a full command."
        )
    if is_dry_run:
        _stay_offline(options)


def _limit_workers(pool: WorkerOptions, workers: int) -> None:
    if pool.max_num_workers not in (None, workers):
        other = f"--max_num_workers={pool.max_num_workers}"
    elif (pool.num_workers or 0) > workers:
        other = f"--num_workers={pool.num_workers}"
    else:
        pool.max_num_workers = workers
        return
    raise TrackwayError(
        f"--workers {workers} is the most machines that Dataflow may use, which contradicts "
        f"{other}. Drop one of the two."
    )


def _settle_locations(cloud: GoogleCloudOptions, validator: PipelineOptionsValidator) -> list[str]:
    """As in Beam, either location stands in for the other. Return the mistakes."""
    locations = {name: getattr(cloud, name) for name in ("temp_location", "staging_location")}
    is_local = _is_local(cloud.dataflow_endpoint)
    usable = {
        name: location
        for name, location in locations.items()
        if location and (is_local or not validator.validate_gcs_path(cloud, name))
    }
    unusable = [
        f"--{name}={location} is no folder in a valid gs:// bucket."
        for name, location in locations.items()
        if location and name not in usable
    ]
    if not usable:
        return [*unusable, "Pass --temp_location=gs://BUCKET/temp, in a bucket that exists."]
    stand_in = next(iter(usable.values()))
    for mistake in unusable:
        log.warning("%s Using %s instead.", mistake, stand_in)
    for name in locations:
        setattr(cloud, name, usable.get(name, stand_in))
    return []


def _stay_offline(options: PipelineOptions) -> None:
    """Turn off all that Beam would fetch or look up while it builds the job graph."""
    cloud, setup = options.view_as(GoogleCloudOptions), options.view_as(SetupOptions)
    # Never contacted. Only this host name makes Beam skip its look-ups.
    cloud.dataflow_endpoint, cloud.no_auth = "http://localhost:9", True
    setup.prebuild_sdk_container_engine = setup.gbek = None
    setup.requirements_cache = "skip"
    if is_remote(setup.sdk_location):
        setup.sdk_location = "container"
    if setup.extra_packages:
        setup.extra_packages = [p for p in setup.extra_packages if not is_remote(p)]
    debug = options.view_as(DebugOptions)
    debug.experiments = [*(debug.experiments or ()), "disable_logging_submission_environment"]

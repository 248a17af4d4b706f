"""Beam's options, as a copy that a launch may change."""

import contextlib
import copy
import io
import itertools
from typing import Any

from apache_beam.options.pipeline_options import PipelineOptions, TestOptions

from trackway.errors import TrackwayError


def copy_options(options: Any) -> PipelineOptions:
    """Copy a `PipelineOptions`, or make one from a list of flags.

    A bare `--dry_run` is accepted, and `--dry_run=False` means no dry run.
    """
    if not isinstance(options, PipelineOptions):
        options = PipelineOptions(list(options or ()))
    copied = copy.copy(options)
    # Every view shares these values, and Beam's own copy loses `impersonate_service_account`.
    copied._all_options = dict(options._all_options)
    if options._flags:
        copied._flags = [
            "--dry_run=True" if flag == "--dry_run" and following.startswith("-") else flag
            for flag, following in itertools.pairwise([*options._flags, "-"])
        ]
    _check_syntax(copied)
    test = copied.view_as(TestOptions)
    if str(test.dry_run).lower() in ("false", "0"):  # Beam takes any text for true.
        test.dry_run = False
    return copied


def _check_syntax(options: PipelineOptions) -> None:
    """Beam's parser would print pages of usage and exit."""
    try:
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            options.get_all_options(retain_unknown_options=True)
    except SystemExit:
        cause = printed.getvalue().rpartition("error: ")[2].strip()
        raise TrackwayError(f"Beam cannot read its options ({cause}). Correct that one.") from None

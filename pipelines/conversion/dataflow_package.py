"""Gives the package that Beam stages its dependencies, where no worker image has them.

A worker installs the archive of `--setup_file` without extras, so it could not even open `gs://`.
"""

import contextlib
import importlib.metadata
import tempfile
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from apache_beam.options.pipeline_options import PipelineOptions, SetupOptions, WorkerOptions
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet


@contextlib.contextmanager
def staged_requirements(options: PipelineOptions, locations: Sequence[str]) -> Iterator[None]:
    """Within the block, `options` name a requirements file that holds the `dataflow` extra.

    Its versions are this machine's. Nothing changes unless `--setup_file` is Trackway's own, and
    the user has given neither an image nor a requirements file.

    Args:
        options: The launch's own copy.
        locations: The folders that the workers open. One in S3 adds `s3fs`.
    """
    setup, pool = options.view_as(SetupOptions), options.view_as(WorkerOptions)
    is_provided = pool.sdk_container_image or setup.requirements_file
    project = {} if is_provided else _read_project(setup.setup_file)
    if project.get("name") != "trackway":
        yield
        return
    lines = {*map(_pinned, project["dependencies"]), *_requirements_of(project, "dataflow")}
    if any(location.startswith("s3://") for location in locations):
        lines.add(_pinned("s3fs"))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "requirements.txt")
        path.write_text("".join(f"{line}\n" for line in sorted(lines)))
        setup.requirements_file = str(path)
        # Beam would download a gigabyte of wheels here, only to upload them.
        setup.requirements_cache = setup.requirements_cache or "skip"
        try:
            yield
        finally:
            setup.requirements_file = None


def _read_project(setup_file: str | None) -> dict[str, Any]:
    """Empty for anything but a sound `pyproject.toml`. Beam reports a faulty one."""
    try:
        return tomllib.loads(Path(setup_file).read_text())["project"] if setup_file else {}
    except (OSError, ValueError, KeyError):
        return {}


def _requirements_of(project: dict[str, Any], extra: str) -> Iterator[str]:
    for line in project["optional-dependencies"][extra]:
        requirement = Requirement(line)
        if requirement.name == project["name"]:
            for included in requirement.extras:
                yield from _requirements_of(project, included)
        else:
            yield _pinned(line)


def _pinned(line: str) -> str:
    requirement = Requirement(line)
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        # No index has a local version, such as 1.2+cpu.
        version = importlib.metadata.version(requirement.name).partition("+")[0]
        requirement.specifier = SpecifierSet(f"=={version}")
    return str(requirement)

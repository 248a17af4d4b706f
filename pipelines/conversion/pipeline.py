"""The Beam pipeline, which is the same on every runner.

    plan -> tasks -> reshuffle -> write shards

Only task descriptions pass through the shuffle. Episode bytes go from the source to their shard.
"""

import asyncio
import json
import logging
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    DirectOptions,
    SetupOptions,
    StandardOptions,
    TestOptions,
)
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.runner import create_runner
from apache_beam.transforms.environments import SubprocessSDKEnvironment

from pipelines.conversion.dataflow_options import prepare_options
from pipelines.conversion.dataflow_package import staged_requirements
from pipelines.conversion.dataflow_record import JobRecord
from pipelines.conversion.options import copy_options
from pipelines.conversion.processes import run_with_worker_processes, worker_command
from pipelines.conversion.work import Planned, Task
from pipelines.conversion.worker import Assignment, Job, Worker, assignments
from trackway.buckets import is_remote
from trackway.config import parse, to_json_data
from trackway.errors import TrackwayError
from trackway.extras import check_installed, install_command
from trackway.files import AnyPath
from trackway.text import one_line

log = logging.getLogger("trackway.convert")

# Worker processes take seconds to start. Threads start at once, but share the GIL and HDF5's lock.
_BYTES_WORTH_A_PROCESS = 32 << 20
_DATAFLOW_PACKAGES = ("google.cloud.dataflow", "google.cloud.storage")


def pack(assignment: Assignment) -> bytes:
    """Beam would pickle each episode's entry apart, and hold several copies of them all."""
    return zlib.compress(json.dumps(to_json_data(assignment)).encode())


class WriteShards(beam.DoFn):
    def __init__(self, job: Job) -> None:
        self._job = job

    def setup(self) -> None:
        self._worker = Worker(self._job)

    def process(self, packed: bytes) -> Iterator[int]:
        task, episodes = json.loads(zlib.decompress(packed))
        self._worker.run(parse(Task, task), [parse(Planned, episode) for episode in episodes])
        yield task["number"]

    def teardown(self) -> None:
        self._worker.close()


class Launch:
    """A runner and its options, checked before anything is written.

    Args:
        options: A `PipelineOptions`, which is left unchanged, or a list of Beam's flags.
        runner: A runner, in place of the one that the options name.
        workers: The user's own `--workers`, if any. On Dataflow it is the most machines to use.

    Raises:
        TrackwayError: The runner cannot start, or would refuse the options.
    """

    def __init__(self, options: Any, runner: Any = None, workers: int | None = None) -> None:
        self.options = copy_options(options)
        name = self.options.view_as(StandardOptions).runner
        # Beam's default, DirectRunner, would try to download a binary.
        if name is None or name.lower() in ("direct", "directrunner"):
            name = "FnApiRunner"
        try:
            self.runner = runner or create_runner(name)
        except (ImportError, ValueError, AttributeError) as error:
            raise TrackwayError(
                f"Beam cannot start the runner '{name}' ({error}). Check its name. For Dataflow, "
                f"run: {install_command('dataflow')}"
            ) from None
        self._is_default_runner = runner is None and type(self.runner) is FnApiRunner
        # Everything a worker runs is importable or inside the job.
        self.options.view_as(SetupOptions).save_main_session = False
        if self._is_dataflow:
            check_installed(_DATAFLOW_PACKAGES, "dataflow")
            prepare_options(self.options, self.runner, workers)
        elif self.is_dry_run:
            raise TrackwayError(
                "Only Dataflow has a dry run. Add --runner=DataflowRunner, or drop --dry_run."
            )
        elif workers is not None and not self._runs_on("FnApiRunner"):
            log.warning(
                "--workers has no effect on %s. Size the cluster with that runner's own options.",
                type(self.runner).__name__,
            )

    @property
    def is_dry_run(self) -> bool:
        """Whether the job graph is only to be built, with no call to any service."""
        return bool(self.options.view_as(TestOptions).dry_run)

    @property
    def _is_dataflow(self) -> bool:
        return self._runs_on("DataflowRunner")

    def _runs_on(self, runner: str) -> bool:
        return any(cls.__name__ == runner for cls in type(self.runner).__mro__)

    def check_reach(self, *locations: str) -> None:
        """Fail now, not after Dataflow has spent minutes starting workers."""
        if not self._is_dataflow:
            return
        known = self.options.get_all_options()
        if not any(
            known.get(key) for key in ("sdk_container_image", "setup_file", "extra_packages")
        ):
            raise TrackwayError(
                "Dataflow's workers would not have Trackway. Pass --sdk_container_image "
                "(docs/scaling.md)."
            )
        local = [location for location in locations if not is_remote(location)]
        if local and not self.is_dry_run:
            raise TrackwayError(f"Dataflow's workers cannot reach {local[0]}. Use a gs:// path.")

    def await_earlier_job(self, record: AnyPath) -> None:
        """Wait for any Dataflow job that `record` names, whichever runner this launch has.

        Call it before anything in OUT is changed. It removes the record once the job has ended.

        Args:
            record: The file that an earlier `run` or `execute` was given. If there is none, that
                costs one read.

        Raises:
            TrackwayError: A job is recorded, and whether it has ended cannot be learnt.
        """
        file = JobRecord(record)
        while job := file.read():  # Another command that was waiting may have started the next.
            try:
                check_installed(_DATAFLOW_PACKAGES, "dataflow")
                from pipelines.conversion.dataflow import await_job

                await_job(job, self.options)
            except TrackwayError as error:
                raise TrackwayError(
                    f"An earlier command's {job} may still be running, and its state cannot be "
                    f"learnt ({error}). Repeat the command once it can. If you know that the job "
                    f"has ended, delete {record}."
                ) from None
            file.remove(job)

    def run(self, job: Job, workers: int, size: float, record: AnyPath | None = None) -> None:
        """Run the unfinished tasks that are planned in `job.out`. The rest is as for `execute`."""

        def build(pipeline: beam.Pipeline) -> object:
            return (
                pipeline
                | "Plan" >> beam.Create([job.out])
                | "ListTasks" >> beam.FlatMap(assignments)
                | "Pack" >> beam.Map(pack)
                | "Spread" >> beam.Reshuffle()
                | "WriteShards" >> beam.ParDo(WriteShards(job))
            )

        self.execute(build, workers, size, job.root, job.out, record=record)

    def execute(
        self,
        build: Callable[[beam.Pipeline], object],
        workers: int,
        size: float,
        *locations: str,
        record: AnyPath | None = None,
    ) -> None:
        """Run a pipeline to its end. On Dataflow, Ctrl-C cancels the job.

        Args:
            build: Adds the steps to an empty pipeline.
            workers: How many the default runner starts.
            size: How many bytes the job handles. Threads serve a small one, processes a large one.
            locations: The folders that it reads and writes.
            record: A file that exists for as long as a Dataflow job may be running. Other runners
                and dry runs write none.

        Raises:
            TrackwayError: The job was refused, failed or was cancelled, or contact was lost.
        """

        def start(runner: Any = self.runner, options: Any = self.options) -> Any:
            pipeline = beam.Pipeline(runner, options)
            build(pipeline)
            return pipeline.run()

        if self._is_dataflow:
            with staged_requirements(self.options, locations):
                self._run_on_dataflow(start, record)
            return
        if self._runs_on("FnApiRunner"):
            self._choose_local_workers(workers, size, locations)
        try:
            if self.options.view_as(DirectOptions).direct_running_mode == "multi_processing":
                run_with_worker_processes(lambda: start(*self._with_worker_command()))
            else:
                start().wait_until_finish()
        except TrackwayError:
            raise
        except (Exception, asyncio.CancelledError) as error:  # Each runner has its own kinds.
            raise TrackwayError(
                f"The job stopped on {type(self.runner).__name__} ({one_line(error)}). "
                "Repeat the command to resume."
            ) from error

    def _choose_local_workers(self, workers: int, size: float, locations: Sequence[str]) -> None:
        direct = self.options.view_as(DirectOptions)
        explicit = self.options.get_all_options(drop_default=True)
        if "direct_num_workers" in explicit:
            return
        direct.direct_num_workers = workers
        if workers > 1 and "direct_running_mode" not in explicit:
            is_private = "memory://" in " ".join(locations)  # to this process
            use_threads = size < _BYTES_WORTH_A_PROCESS or is_private
            direct.direct_running_mode = "multi_threading" if use_threads else "multi_processing"

    def _with_worker_command(self) -> tuple[Any, Any]:
        """The runner and the options with which to start worker processes."""
        if not self._is_default_runner:
            return self.runner, self.options
        options = copy_options(self.options)
        # In any of its modes, Beam would replace this environment or warn of the workers' number.
        options.view_as(DirectOptions).direct_running_mode = None
        return FnApiRunner(SubprocessSDKEnvironment.from_command_string(worker_command())), options

    def _run_on_dataflow(self, start: Callable[[], Any], record: AnyPath | None) -> None:
        from pipelines.conversion.dataflow import run_job

        if not self.is_dry_run:
            run_job(start, self.runner, self.options, JobRecord(record))
            return
        try:
            start()
        except Exception as error:  # Beam builds `--setup_file`, and opens every file to stage.
            raise TrackwayError(
                f"Beam cannot build the job ({one_line(error)}). Correct that, and repeat "
                "the command."
            ) from error

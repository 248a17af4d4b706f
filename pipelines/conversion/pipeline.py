"""The Beam pipeline, which is the same on every runner.

    plan -> tasks -> reshuffle -> write shards

Only task descriptions pass through the shuffle. Episode bytes go from the source to their shard.
"""

import json
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    DirectOptions,
    PipelineOptions,
    SetupOptions,
    StandardOptions,
    TestOptions,
)
from apache_beam.runners.runner import create_runner

from pipelines.conversion.processes import run_with_worker_processes
from pipelines.conversion.work import Planned, Task
from pipelines.conversion.worker import Assignment, Job, Worker, assignments
from trackway.buckets import is_remote
from trackway.config import parse, to_json_data
from trackway.errors import TrackwayError
from trackway.extras import install_command

# Worker processes take seconds to start. Threads start at once, but share the GIL and HDF5's lock.
_BYTES_WORTH_A_PROCESS = 32 << 20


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
    """A runner and its options, checked before anything is written."""

    def __init__(self, options: Any, runner: Any = None) -> None:
        """`options` is a `PipelineOptions`, or a list of flags."""
        if not isinstance(options, PipelineOptions):
            options = PipelineOptions(list(options or ()))
        self.options = options
        name = options.view_as(StandardOptions).runner
        # Beam's default, DirectRunner, would try to download a binary.
        if name is None or name.lower() in ("direct", "directrunner"):
            name = "FnApiRunner"
        try:
            self.runner = runner or create_runner(name)
        except (ImportError, ValueError) as error:
            raise TrackwayError(
                f"Beam cannot start the runner '{name}' ({error}). Check its name. For Dataflow, "
                f"run: {install_command('dataflow')}"
            ) from None
        if self.is_dry_run and not self._is_dataflow:
            raise TrackwayError(
                "Only Dataflow has a dry run. Add --runner=DataflowRunner, or drop --dry_run."
            )

    @property
    def is_dry_run(self) -> bool:
        return bool(self.options.view_as(TestOptions).dry_run)

    @property
    def _is_dataflow(self) -> bool:
        return any(cls.__name__ == "DataflowRunner" for cls in type(self.runner).__mro__)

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

    def run(self, job: Job, workers: int, size: float) -> None:
        def build(pipeline: beam.Pipeline) -> object:
            return (
                pipeline
                | "Plan" >> beam.Create([job.out])
                | "ListTasks" >> beam.FlatMap(assignments)
                | "Pack" >> beam.Map(pack)
                | "Spread" >> beam.Reshuffle()
                | "WriteShards" >> beam.ParDo(WriteShards(job))
            )

        self.execute(build, workers, size, job.root, job.out)

    def execute(
        self, build: Callable[[beam.Pipeline], object], workers: int, size: float, *locations: str
    ) -> None:
        """Run the pipeline that `build` fills, which handles `size` bytes at `locations`."""
        direct = self.options.view_as(DirectOptions)
        explicit = self.options.get_all_options(drop_default=True)
        if type(self.runner).__name__ == "FnApiRunner" and "direct_num_workers" not in explicit:
            direct.direct_num_workers = workers
            if workers > 1 and "direct_running_mode" not in explicit:
                is_private = "memory://" in " ".join(locations)  # to this process
                use_threads = size < _BYTES_WORTH_A_PROCESS or is_private
                direct.direct_running_mode = (
                    "multi_threading" if use_threads else "multi_processing"
                )
        # Everything a worker runs is importable or inside the job.
        self.options.view_as(SetupOptions).save_main_session = False
        pipeline = beam.Pipeline(self.runner, self.options)
        build(pipeline)
        if direct.direct_running_mode == "multi_processing":
            run_with_worker_processes(pipeline.run)
        elif self.is_dry_run:
            pipeline.run()
        else:
            pipeline.run().wait_until_finish()

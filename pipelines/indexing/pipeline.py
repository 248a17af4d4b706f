"""The Beam pipeline, which is the same on every runner.

    plan -> tasks -> reshuffle -> index shards

Only task descriptions pass through the shuffle.
"""

from collections.abc import Iterator

import apache_beam as beam

from pipelines.indexing.dataset import Task
from pipelines.indexing.work import Work
from pipelines.indexing.worker import Job, Worker
from trackway.buckets import as_path


def planned_tasks(out: str) -> list[Task]:
    """Read by the pipeline, so that the job graph is the same size for any number of shards."""
    return Work(as_path(out)).read_plan()


class IndexShards(beam.DoFn):
    """Leaves a receipt for each task."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def setup(self) -> None:
        self._worker = Worker(self._job)

    def process(self, task: Task) -> Iterator[str]:
        self._worker.run(task)
        yield task.key


def build(job: Job, pipeline: beam.Pipeline) -> object:
    """Add the job's steps to `pipeline`."""
    return (
        pipeline
        | "Plan" >> beam.Create([job.out])
        | "ListTasks" >> beam.FlatMap(planned_tasks)
        | "Spread" >> beam.Reshuffle()
        | "IndexShards" >> beam.ParDo(IndexShards(job))
    )

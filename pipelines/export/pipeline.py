"""The Beam pipeline, which is the same on every runner and for both rounds of tasks.

    plan -> task numbers -> reshuffle -> survey or write

Only numbers pass through the shuffle. Episode bytes go from the dataset to their files.
"""

from collections.abc import Iterator

import apache_beam as beam

from pipelines.export.work import Work
from pipelines.export.worker import Worker
from pipelines.sources.listing import absolute


def unfinished(out: str, tasks: range) -> list[int]:
    """Listed by the pipeline, so that the job graph is the same size for any number of tasks."""
    return sorted(set(tasks) - Work(absolute(out)).finished())


class RunTasks(beam.DoFn):
    def __init__(self, dataset: str, out: str) -> None:
        self._places = dataset, out

    def setup(self) -> None:
        self._worker = Worker(*self._places)

    def process(self, number: int) -> Iterator[int]:
        self._worker.run(number)
        yield number


def build(dataset: str, out: str, tasks: range, pipeline: beam.Pipeline) -> object:
    """Add the job's steps to `pipeline`."""
    return (
        pipeline
        | "Plan" >> beam.Create([out])
        | "ListTasks" >> beam.FlatMap(unfinished, tasks)
        | "Spread" >> beam.Reshuffle()
        | "RunTasks" >> beam.ParDo(RunTasks(dataset, out))
    )

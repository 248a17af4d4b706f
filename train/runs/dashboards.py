"""Metrics for TensorBoard, and on request for Weights & Biases, which also gets pictures and videos."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trackway.errors import TrackwayError
from trackway.extras import require

TENSORBOARD_FOLDER = "tensorboard"


class TensorBoard:
    def __init__(self, folder: Path, resume_step: int) -> None:
        # TensorBoard then hides what a killed run logged after its last checkpoint.
        purge_step = resume_step + 1 if resume_step else None
        self._writer = require("tensorboardX", "train").SummaryWriter(
            str(folder / TENSORBOARD_FOLDER), purge_step=purge_step, flush_secs=10
        )

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, folder: Path, project: str, name: str, run_id: str, config: Any) -> None:
        self._wandb = wandb = require("wandb", "wandb")
        try:
            self._run = wandb.init(
                project=project, name=name, id=run_id, resume="allow", dir=folder, config=config
            )
        except wandb.errors.Error as error:
            raise TrackwayError(
                f"Weights & Biases did not start ({error}). Run `wandb login`, "
                "set WANDB_MODE=offline, or drop --project."
            ) from None
        # Its own step counter may never go back, as a resumed run's does.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def log_media(self, step: int, paths: Iterable[Path]) -> None:
        """Log PNG and MP4 files, each as `eval/` and its name without the ending."""
        media = {
            f"eval/{path.stem}": self._wandb.Video(str(path), format="mp4")
            if path.suffix == ".mp4"
            else self._wandb.Image(str(path))
            for path in paths
        }
        self._run.log({"step": step, **media})

    def close(self) -> None:
        self._run.finish()

"""The TFDS builder that each format folder subclasses, so that `tfds build` runs `convert`."""

import dataclasses
import inspect
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
from tensorflow_datasets.core.dataset_builder import FileReaderBuilder

from pipelines.conversion.publish import DESCRIPTION
from pipelines.conversion.run import check_same_settings, convert, find_sources, reader_fingerprint
from pipelines.conversion.settings import Settings
from pipelines.conversion.work import WORK_FOLDER
from pipelines.sources.doubles import distinct_sources
from pipelines.sources.formats import Format
from pipelines.sources.listing import Listing, absolute
from trackway.config import parse, to_json_data
from trackway.data.storage.manifest import Manifest
from trackway.data.storage.schema import DATASET_VERSION
from trackway.errors import TrackwayError
from trackway.files import fingerprint


class ConversionConfig(tfds.core.BuilderConfig):
    """`--config JSON`: the settings of `trackway convert`, with `name`, `workers` and `skip_bad`."""

    def __init__(
        self,
        name: str | None = None,
        workers: int | None = None,
        skip_bad: bool = False,
        **settings: Any,
    ) -> None:
        self.settings = parse(Settings, settings)
        self.workers, self.skip_bad = workers, skip_bad
        # TFDS reuses whatever it has under a name, so the name must follow the settings.
        values = to_json_data(self.settings)
        if self.settings.fps is None:  # Datasets that predate this setting keep their names.
            del values["fps"]
        super().__init__(name=name or f"settings_{fingerprint(values)[:8]}")


class TrajectoryBuilder(FileReaderBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Converts the files in `--manual_dir` with the `reader.py` beside the subclass."""

    VERSION = tfds.core.Version(DATASET_VERSION)
    BUILDER_CONFIGS = [ConversionConfig("default")]  # noqa: RUF012
    MANUAL_DOWNLOAD_INSTRUCTIONS = "Pass the folder of raw files as --manual_dir."

    def download_and_prepare(self, *, download_config: Any = None, **kwargs: Any) -> None:
        config = dataclasses.replace(
            download_config or tfds.download.DownloadConfig(), try_download_gcs=False
        )
        manifest = Manifest(absolute(self.data_dir))
        if "settings" in manifest and not config.download_mode.overwrite_dataset:
            check_same_settings(
                self.data_dir, manifest["settings"], to_json_data(self.builder_config.settings)
            )
            reader = reader_fingerprint(Format.find(self._folder()))
            if manifest.get("reader", reader) != reader:
                raise TrackwayError(
                    f"{self.data_dir} was built by another version of its reader. Pass --overwrite."
                )
            if config.manual_dir and absolute(config.manual_dir).exists():
                listing = Listing(absolute(config.manual_dir))
                stamps = find_sources(listing, Format.find(self._folder()))
                stamps = distinct_sources(listing, stamps, manifest["sources"])
                if stamps != {name: file["stamp"] for name, file in manifest["sources"].items()}:
                    raise TrackwayError(
                        f"{self.data_dir} was built from other files than those now in "
                        f"{config.manual_dir}. Pass --overwrite, or use `trackway convert` to append."
                    )
        super().download_and_prepare(download_config=config, **kwargs)

    def _info(self) -> Any:
        # The features depend on the raw files, so they are read back once those are converted.
        return tfds.core.DatasetInfo(builder=self, description=DESCRIPTION)

    def _download_and_prepare(self, dl_manager: Any, download_config: Any) -> None:
        if (
            download_config.max_examples_per_split is not None
            or self.info.file_format.value != "tfrecord"
        ):
            raise TrackwayError(
                "Trackway's builders write every episode, as tfrecord. "
                "Drop --max_examples_per_split and --file_format."
            )
        config = self.builder_config
        manifest = convert(
            download_config.manual_dir or dl_manager.manual_dir,
            self.data_dir,
            config.settings,
            format=self._folder(),
            workers=config.workers,
            skip_bad=config.skip_bad,
            beam_options=download_config.beam_options,
            beam_runner=download_config.beam_runner,
        )
        if manifest is None:
            raise SystemExit(0)  # A dry run. TFDS removes its unfinished folder on the way out.
        (self.data_path / WORK_FOLDER).rmtree()  # TFDS builds all or nothing, and never appends.
        link = self.data_path / DATASET_VERSION  # TFDS gives the dataset its own version folder.
        if link.exists():
            link.rmtree()
        self.info.read_from_directory(self.data_dir)

    def _folder(self) -> Path:
        return Path(inspect.getfile(type(self))).parent

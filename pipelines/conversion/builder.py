"""The TFDS builder that each format folder subclasses, so that `tfds build` runs `convert`."""

import dataclasses
import inspect
import logging
import tempfile
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
from tensorflow_datasets.core.dataset_builder import FileReaderBuilder

from pipelines.conversion.build_flags import BuildFlags
from pipelines.conversion.output import Snapshot, remove_all, remove_if_empty
from pipelines.conversion.publish import DESCRIPTION
from pipelines.conversion.resuming import check_same_settings, reader_fingerprint
from pipelines.conversion.run import Conversion, find_sources, open_launch
from pipelines.conversion.settings import Settings
from pipelines.conversion.work import JOB_FILE, WORK_FOLDER
from pipelines.sources.doubles import distinct_sources
from pipelines.sources.formats import Format
from pipelines.sources.listing import Listing, absolute
from trackway.config import parse, to_json_data
from trackway.data.storage.manifest import Manifest
from trackway.data.storage.schema import DATASET_VERSION
from trackway.errors import TrackwayError
from trackway.files import fingerprint

log = logging.getLogger("trackway.convert")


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

    _is_replacing = False

    def __init__(self, **arguments: Any) -> None:
        if str(arguments.get("data_dir")).startswith("s3://"):
            raise TrackwayError(
                "TFDS cannot write to S3. Give a local or a gs:// --data_dir, or run "
                f"`trackway convert RAW {arguments['data_dir']}/{self.name}/{DATASET_VERSION}`."
            )
        super().__init__(**arguments)

    # TFDS deletes a dataset before it builds the one that replaces it, so any refusal would lose
    # both. It does so in two places. The next two methods hide the old dataset from each, which
    # leaves it to TFDS's last step, once the new one is whole.
    def is_prepared(self) -> bool:
        caller = inspect.stack(0)[1]
        flags = caller.frame.f_locals if caller.function == "_make_builder" else {}
        is_overwriting = flags.get("overwrite") and not flags.get("fail_if_exists")
        return not is_overwriting and super().is_prepared()

    @property
    def data_path(self) -> Any:
        path = super().data_path
        return path.with_name(f"{path.name}.absent") if self._is_replacing else path

    def download_and_prepare(self, *, download_config: Any = None, **kwargs: Any) -> None:
        config = dataclasses.replace(
            download_config or tfds.download.DownloadConfig(), try_download_gcs=False
        )
        file_format = kwargs.get("file_format") or self.info.file_format
        if tfds.core.FileFormat.from_value(file_format).value != "tfrecord":
            raise TrackwayError("Trackway's builders write tfrecord. Drop --file_format.")
        flags = _flags_in(config)
        if config.beam_options and (launch := self._launch(config)).is_dry_run:
            # Before TFDS makes any folder. It never resumes, so what `data_dir` holds is no matter.
            source = config.manual_dir or absolute(self.data_dir_root) / "downloads/manual"
            with tempfile.TemporaryDirectory() as out:
                self._conversion(source, out, flags).run(launch, self.builder_config.workers)
            raise SystemExit(0)
        if not config.download_mode.overwrite_dataset:
            self._check_reuse(config.manual_dir, flags)
        self._is_replacing = config.download_mode.overwrite_dataset
        try:
            super().download_and_prepare(download_config=config, **kwargs)
        finally:
            self._is_replacing = False

    def _check_reuse(self, source: Any, flags: BuildFlags) -> None:
        """TFDS serves whatever it has under a name, however that was built."""
        manifest = Manifest(absolute(self.data_dir))
        if "settings" not in manifest:
            return
        check_same_settings(
            self.data_dir, manifest["settings"], to_json_data(self.builder_config.settings)
        )
        source_format = Format.find(self._folder())
        if manifest.get("reader") not in (None, reader_fingerprint(source_format)):
            raise TrackwayError(
                f"{self.data_dir} was built by another version of its reader. Pass --overwrite."
            )
        before = manifest.get("build_flags", {})
        limit = before.get("max_examples_per_split")
        if limit and limit != flags.max_examples_per_split:
            raise TrackwayError(
                f"{self.data_dir} was built with --max_examples_per_split {limit}. Pass --overwrite."
            )
        if idle := [name for name, value in flags.as_dict().items() if before.get(name) != value]:
            log.warning("The dataset exists, so %s does nothing without --overwrite.", idle[0])
        if source and absolute(source).exists():
            listing = Listing(absolute(source))
            stamps = find_sources(listing, source_format)
            stamps = distinct_sources(listing, stamps, manifest["sources"])
            if stamps != {name: file["stamp"] for name, file in manifest["sources"].items()}:
                raise TrackwayError(
                    f"{self.data_dir} was built from other files than those now in "
                    f"{source}. Pass --overwrite, or use `trackway convert` to append."
                )

    def _info(self) -> Any:
        # The features depend on the raw files, so they are read back once those are converted.
        return tfds.core.DatasetInfo(builder=self, description=DESCRIPTION)

    def _download_and_prepare(self, dl_manager: Any, download_config: Any) -> None:
        self._is_replacing = False
        source = download_config.manual_dir or dl_manager.manual_dir
        conversion = self._conversion(source, self.data_dir, _flags_in(download_config))
        launch = self._launch(download_config)
        # Each build has a new folder, which TFDS removes after a failure, so the record lies beside.
        record = conversion.out.parent / JOB_FILE
        launch.await_earlier_job(record)
        conversion.run(launch, self.builder_config.workers, record)
        # TFDS builds all or nothing, never appends, and gives the dataset its own version folder.
        for folder in (conversion.out / WORK_FOLDER, conversion.out / DATASET_VERSION):
            remove_all([folder / file for file in Snapshot(folder).files])
            remove_if_empty(folder)
        self.info.__dict__ = self._info().__dict__  # It would keep a replaced dataset's features.
        self.info.read_from_directory(self.data_dir)

    def _conversion(self, source: Any, out: Any, flags: BuildFlags) -> Conversion:
        config = self.builder_config
        return Conversion(source, out, config.settings, self._folder(), config.skip_bad, flags)

    def _launch(self, config: Any) -> Any:
        return open_launch(config.beam_options, config.beam_runner, self.builder_config.workers)

    def _folder(self) -> Path:
        return Path(inspect.getfile(type(self))).parent


def _flags_in(config: Any) -> BuildFlags:
    """Those of a `DownloadConfig` that differ from its defaults."""
    usual = tfds.download.DownloadConfig()
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(BuildFlags)}
    return BuildFlags(**{key: v for key, v in values.items() if v != getattr(usual, key)})

"""Turn raw files into an RLDS dataset. Repeat the command to resume or append."""

import argparse
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from trackway import flags
from trackway.errors import TrackwayError
from trackway.extras import check_installed, needs_extra
from trackway.text import split_totals

_PACKAGES = (
    "apache_beam",
    "tensorflow_datasets",
    "av",
    "h5py",
    "pyarrow",
    "zarr",
    "rosbags",
    "mcap",
)
_SETTING_FLAGS = {
    "observation": ("KEYS", "fields or topics to observe: comma-separated names or globs"),
    "action": ("KEYS", "fields or topics to join into the action"),
    "exclude": ("KEYS", "fields or cameras to leave out"),
    "fps": (
        "HZ",
        "the steps in a second, if the source does not say; for a bag, the rate to sample at",
    ),
    "chunk": ("H", "store action chunks of H steps"),
    "scales": ("1,4,16", "store state deltas at these numbers of steps"),
    "delta_fields": ("KEYS", "the fields of those deltas (default: state)"),
    "val_fraction": ("X", "the share of episodes to hold out (default: 0)"),
}
_IMAGE_FLAGS = {
    "image_size": ("size", "H,W", "resize every camera"),
    "color_order": ("color_order", "rgb|bgr", "the source's channel order"),
    "flip": ("flip", "vertical|horizontal|rotate_180", "turn every frame"),
    "image_encoding": ("encoding", "jpeg|png", "png is lossless"),
    "jpeg_quality": ("quality", "Q", "1 to 100 (default: 95)"),
}


def add_flags(parser: flags.Parser) -> None:
    parser.hint = "Beam options follow a lone `--`"
    parser.epilog = f"{flags.OVERRIDES_HELP} Beam options follow a lone `--`."
    parser.set_defaults(overrides={}, beam_options=[])
    parser.add_argument("source", help="a raw file, or a folder of them")
    parser.add_argument("out", help="the dataset's folder")
    parser.add_argument("--format", help="a format's name, or your reader's path (default: detect)")
    parser.add_argument("--config", metavar="FILE", help="settings, as JSON or Python")
    for name, (metavar, text) in _SETTING_FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=text)
    for name, (_, metavar, text) in _IMAGE_FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=text)
    parser.add_argument(
        "--workers", metavar="N", type=flags.positive_int, help="default: all cores"
    )
    parser.add_argument("--skip-bad", action="store_true", help="set bad episodes aside and go on")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="write nothing: convert a few episodes, and estimate the whole job from them",
    )


def run(parsed: argparse.Namespace) -> None:
    check_installed(_PACKAGES, "convert")
    settings = {name: getattr(parsed, name) for name in _SETTING_FLAGS}
    settings |= {
        f"images.*.{key}": getattr(parsed, name) for name, (key, *_) in _IMAGE_FLAGS.items()
    }
    settings = {key: value for key, value in settings.items() if value is not None}
    with needs_extra("convert"):
        from pipelines.conversion import convert, rehearse
        from pipelines.sources.outcomes import IncompleteRequest
    settings = flags.override(flags.read_config(parsed.config), settings | _typed_overrides(parsed))
    places = parsed.source, parsed.out
    try:
        if parsed.rehearse:
            print(rehearse(*places, settings, format=parsed.format, skip_bad=parsed.skip_bad))
            return
        manifest = convert(
            *places,
            settings,
            format=parsed.format,
            workers=parsed.workers,
            skip_bad=parsed.skip_bad,
            beam_options=parsed.beam_options,
        )
    except IncompleteRequest as error:  # An error is one line, so the rest goes before it.
        if error.contents:
            print(error.contents, end="\n\n", flush=True)
        if error.flags:
            print(f"For example:\n\n    {_completed(parsed, error.flags)}\n", flush=True)
        raise TrackwayError(error.reason) from None
    if manifest:
        print(_summary(parsed.out, manifest))


def _completed(parsed: argparse.Namespace, more: Sequence[str]) -> str:
    """The user's command, with more flags."""
    words = ["trackway", "convert", parsed.source, parsed.out, *more]
    for name in ("format", "config", *_SETTING_FLAGS, *_IMAGE_FLAGS, "workers"):
        flag, value = f"--{name.replace('_', '-')}", getattr(parsed, name)
        words += [flag, str(value)] * (value is not None and flag not in more)
    words += ["--skip-bad"] * parsed.skip_bad + ["--rehearse"] * parsed.rehearse
    words += [f"--config.{k}={text}" for k, text in getattr(parsed.overrides, "texts", {}).items()]
    return shlex.join(words + ["--", *parsed.beam_options] * bool(parsed.beam_options))


def _typed_overrides(parsed: argparse.Namespace) -> dict[str, Any]:
    from pipelines.conversion.settings import Settings
    from pipelines.sources.formats import Format, detect
    from pipelines.sources.listing import Listing, absolute

    overrides = flags.typed(parsed.overrides, Settings)
    # Only the format knows the types of its options. Finding it takes a listing, so it waits for need.
    if any(overrides[key] != text for key, text in overrides.texts.items()):
        listing = Listing(absolute(parsed.source), leave_out=absolute(parsed.out))
        source_format = Format.find(parsed.format) if parsed.format else detect(listing)
        overrides = flags.typed(overrides, source_format.reader.Options, "options.")
    return overrides


def _summary(out: str, manifest: Mapping[str, Any]) -> str:
    from pipelines.conversion.fault import Fault

    splits = split_totals(manifest["splits"])
    rate = f" at {manifest['fps']:g} fps" if manifest["fps"] else ""
    lines = [f"{out} ({manifest['format']}) holds {splits}{rate}."]
    lines += _uneven_hold_out(manifest["splits"], manifest["settings"]["val_fraction"])
    if unused := manifest["unused_fields"]:
        lines.append(f"Not stored: {', '.join(unused)}. See the settings `observation` and `keep`.")
    if not manifest["action_fields"]:
        lines.append("It has no actions. If the source has some, name them with --action.")
    if rejected := manifest["rejected"]:
        lines.append(f"Set aside {len(rejected)}, all listed in manifest.json:")
        lines += [f"  {Fault(**fault)}" for fault in rejected[:10]]
    return "\n".join(lines)


def _uneven_hold_out(splits: Mapping[str, Any], fraction: float) -> list[str]:
    """An explanation, if chance has made `val` much larger or smaller than was asked."""
    train, held = (splits.get(name, {}).get("episodes", 0) for name in ("train", "val"))
    expected = fraction * (train + held)
    if not (held and fraction) or abs(held - expected) <= max(1, expected / 2):
        return []
    return [
        f"--val-fraction {fraction:g} held out {held:,} of {train + held:,} episodes. The share "
        "varies in a small dataset: each episode is drawn separately, so that appending moves none."
    ]

"""Settings that turned out to change nothing."""

from collections.abc import Collection, Iterator

from pipelines.conversion.settings import Settings
from trackway.data.storage.schema import OBSERVATION, Schema


def idle_settings(settings: Settings, schema: Schema, splits: Collection[str]) -> Iterator[str]:
    if settings.val_fraction and "val" not in splits:
        yield "`val_fraction` held out no episode, so there is no `val` split. It needs more episodes."
    if settings.delta_fields and not settings.scales:
        yield "`delta_fields` does nothing without `scales`."
    for old, new in settings.rename.items():
        if new not in schema.steps and OBSERVATION + new not in schema.steps:
            yield f"`rename` does nothing for '{old}': it renames observations and kept fields alone."

    cameras = {key.removeprefix(OBSERVATION): f for key, f in schema.steps.items() if f.is_image}
    asked = [(settings.for_camera(name), field) for name, field in cameras.items()]
    has_jpegs = any(field.encoding == "jpeg" for field in cameras.values())
    if "*" in settings.images and not cameras:
        yield "The settings for images do nothing, because no camera is stored."
    elif not has_jpegs and any(image.quality or image.encoding == "jpeg" for image, _ in asked):
        yield "The settings for JPEG do nothing, because every camera is stored as PNG."

"""A published model's files, from the Hugging Face Hub or a folder. Only safetensors are read."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trackway.errors import MachineFailure, TrackwayError
from trackway.extras import needs_extra

WEIGHTS_FILE = "model.safetensors"
RESNET18 = "timm/resnet18.a1_in1k"
DINOV2_SMALL = "facebook/dinov2-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
REVISIONS = {
    RESNET18: "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    DINOV2_SMALL: "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    MINILM: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def fetch(model: str, revision: str | None, names: Sequence[str], setting: str) -> dict[str, Path]:
    """Each of a model's files on the local disk. `setting` is the key that named the model."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        for name in (name for name in names if not (folder / name).is_file()):
            raise TrackwayError(
                f"{folder} has no {name}. `{setting}` needs a folder with {', '.join(names)}. "
                "Weights in PyTorch's own format are pickles, which are never read."
            )
        return {name: folder / name for name in names}
    if not _HUB_NAME.fullmatch(model):
        raise TrackwayError(
            f"`{setting}` is '{model}', which is neither a folder nor a model on the Hugging Face "
            "Hub, as in owner/name. Check the path."
        )
    if not (revision := revision or REVISIONS.get(model)):
        raise TrackwayError(
            f"`{setting}` is '{model}', which is no folder. If it is on the Hugging Face Hub, where "
            f"it may change, give its commit as `{setting.rpartition('.')[0]}.revision`."
        )
    with needs_extra("pretrained"):
        from huggingface_hub import errors, hf_hub_download
    try:
        return {name: Path(hf_hub_download(model, name, revision=revision)) for name in names}
    except errors.LocalEntryNotFoundError:
        command = ["hf", "download", model, *names, "--revision", revision, "--local-dir", "FOLDER"]
        raise MachineFailure(
            f"{model} is not in the cache, and the Hugging Face Hub cannot be reached. On a machine "
            f"that reaches it, run `{shlex.join(command)}`. Copy FOLDER here, and set `{setting}` to it."
        ) from None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise TrackwayError(
            f"The Hugging Face Hub does not give {', '.join(names)} of {model} at {revision}: "
            f"{str(error).splitlines()[0]} Check `{setting}` and its `revision`."
        ) from None


def read_weights(path: Path) -> dict[str, np.ndarray]:
    """Its floating-point arrays as float32, under the publisher's names."""
    with needs_extra("pretrained"):
        import safetensors.numpy
    try:
        arrays = safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise TrackwayError(f"{path} cannot be read ({error}). Download it again.") from None
    return {
        name: array.astype(np.float32, copy=False)
        for name, array in arrays.items()
        if array.dtype.kind not in "iub"
    }

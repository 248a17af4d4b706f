"""Optional dependencies, and the command that installs one that is missing."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import json
import urllib.parse
from collections.abc import Iterable, Iterator
from types import ModuleType

from trackway.errors import TrackwayError


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around imports that need an extra. A missing package then names the command to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing(error.name or "A package", extra) from error


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency."""
    with needs_extra(extra):
        return importlib.import_module(module)


def check_installed(packages: Iterable[str], extra: str) -> None:
    """Refuse at once, without the seconds that importing them takes."""
    for package in packages:
        if not is_installed(package):
            raise missing(package, extra)


def is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ImportError:
        return False


def missing(package: str, extra: str) -> TrackwayError:
    return TrackwayError(f"{package} is not installed. Run: {install_command(extra)}")


def install_command(extra: str) -> str:
    """It names the source that Trackway came from, because no package index has it."""
    for distribution in importlib.metadata.distributions(name="trackway"):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if not (url := origin.get("url")):
            break
        pip = "uv pip" if (distribution.read_text("INSTALLER") or "").strip() == "uv" else "pip"
        if origin.get("dir_info", {}).get("editable"):
            folder = urllib.parse.unquote(urllib.parse.urlparse(url).path)
            return f'{pip} install -e "{folder}[{extra}]"'
        if repository := origin.get("vcs_info"):
            url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
        return f'{pip} install "trackway[{extra}] @ {url}"'
    return f'pip install ".[{extra}]", in a clone of Trackway'

"""Gymnasium imports the module in an id such as `module:id`. A saved file may not make it do so."""

import re
import sys
from collections.abc import Iterable

from trackway.errors import TrackwayError
from trackway.files import shipped_folder
from trackway.registry import load_plugins


def check_may_import(saved_ids: Iterable[str | None], typed: object) -> None:
    """Refuse a module unless a shipped preset, a plugin or the command line, `typed`, names it too."""
    for env in saved_ids:
        module, colon, _ = (env or "").partition(":")
        if not colon or module in _modules_in(repr(typed)):
            continue
        load_plugins()
        presets = (path.read_text() for path in shipped_folder("configs").glob("*/*.py"))
        if module not in sys.modules and module not in _modules_in("".join(presets)):
            raise TrackwayError(
                f"The run names the environment '{env}', and making it would run the module "
                f"'{module}'. If you trust that, add --plugin {module}"
            )


def _modules_in(source: str) -> set[str]:
    return set(re.findall(r"""["']([\w.]+):[\w./-]+["']""", source))

"""The 25 datasets that OpenVLA's 7B config names, one step at a time.

The datasets lie under `OPEN_X_ROOT`, or else under data/open_x. See docs/open-x.md.
"""

import os
from typing import Any

import trackway


def get_config() -> dict[str, Any]:
    root = os.environ.get("OPEN_X_ROOT", "data/open_x")
    return trackway.open_x("openvla_magic_soup_plus_minus", root)

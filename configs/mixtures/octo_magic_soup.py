"""The 25 datasets on which Octo was pretrained, with its window and its chunks.

The datasets lie under `OPEN_X_ROOT`, or else under data/open_x. See docs/open-x.md.
"""

import os
from typing import Any

import trackway


def get_config() -> dict[str, Any]:
    root = os.environ.get("OPEN_X_ROOT", "data/open_x")
    return trackway.open_x("octo_magic_soup", root) | {"layout": "octo", "n_obs": 2, "n_action": 4}

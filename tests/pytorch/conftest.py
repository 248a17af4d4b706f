import sys

from tests.support import ROOT

# As Python does for a script, so that the examples import each other. Spawned workers inherit it.
sys.path.insert(0, str(ROOT / "examples"))

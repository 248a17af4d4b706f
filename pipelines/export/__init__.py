"""An RLDS dataset with its edits applied, as LeRobot v3 or as RLDS again."""

from pipelines.export.run import Exported, export

__all__ = ["Exported", "export"]

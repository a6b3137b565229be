"""`log`: write the message to the daemon's log."""

import logging
from typing import Literal

from shoald.kinds.action._base import Action, Invocation

log = logging.getLogger(__name__)


class LogAction(Action, frozen=True, kw_only=True, tag="log"):
    """Writes the message to the daemon's log."""

    level: Literal["info", "warning", "error"] = "info"
    """The level of the log line."""

    def perform(self, run: Invocation) -> None:
        level = logging.getLevelNamesMapping()[self.level.upper()]
        about = {"task_id": run.task.id, "rule": run.record.get("rule")}
        log.log(level, "%s", run.message, extra=about)

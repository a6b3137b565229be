"""Running the actions of a rule's `evidence`, for the model to see what they give.

Each is an ordinary task of the executor. Its id follows from the question's, so a slow process
that is restarted waits for the same tasks, and runs none again.
"""

import logging
import time
from contextlib import suppress
from typing import Any

from shoal.board import to_json
from shoal.decide.llm_queue import Evidence
from shoal.errors import BoardClosed, ShoalError
from shoal.tasks import TaskBus, TaskFailed
from shoal.tasks.keys import slug
from shoal.units import format_duration
from shoald.process import action_keys
from shoald.process.context import Context
from shoald.process.secrets import hidden_in

log = logging.getLogger(__name__)

_PRIORITY = 30.0  # a question waits for it, but an urgent page comes first


def gather(context: Context, question: str, evidence: Evidence, seconds: float) -> dict[str, Any]:
    """What each action gave, or how it failed. They run side by side, for `seconds` in all."""
    if context.dry_run:
        return {name: {"not_run": "this is a dry run"} for name in evidence.actions}
    board, deadline = context.board, time.monotonic() + seconds
    bus = TaskBus(board, max_tasks=2**31, disposable=True)
    found: dict[str, Any] = {}
    tasks: dict[str, str] = {}
    for name in evidence.actions:
        id = f"{action_keys.EVIDENCE}{board.epoch}-{question}-{name}"
        timeout = board.get(action_keys.OPTIONS, {}).get(name, {}).get("timeout", seconds)
        try:
            tasks[name] = bus.submit(
                name,
                evidence.record | {"id": id, "task": id, "action": name},
                id=id,
                priority=_PRIORITY,
                attempts=1,
                timeout=min(timeout, seconds),
                deadline=time.time() + seconds + 1,  # in case this process is killed
                durable=False,
            )
        except BoardClosed:
            raise
        except (ShoalError, TimeoutError) as error:
            found[name] = {"failed": f"it could not be started: {error}"}
    for name, id in tasks.items():
        found[name] = _outcome(context, bus, id, deadline, seconds)
    return {name: hidden_in(found[name], context.hide) for name in evidence.actions}


def _outcome(context: Context, bus: TaskBus, id: str, deadline: float, seconds: float) -> Any:
    try:
        return to_json(bus.result(id, timeout=max(0.0, deadline - time.monotonic())))
    except TaskFailed:
        error = "it has been forgotten"
        with suppress(ShoalError):
            error = (bus.status(id).error or "it was cancelled").removeprefix("ShoalError: ")
        output = context.board.get(action_keys.OUTPUT + slug(id))
        return {"failed": error, **({"output": output} if output else {})}
    except TimeoutError:
        with suppress(ShoalError, TimeoutError):
            bus.cancel(id)
        why = f"it did not finish within {format_duration(seconds)}"
        log.warning("The model goes without some evidence: %s", why, extra={"task_id": id})
        return {"failed": why}
    except BoardClosed:
        raise
    except ShoalError as error:
        return {"failed": f"its result cannot be read: {error}"}

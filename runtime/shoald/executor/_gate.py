"""The gate before an action that has `approve`. Every run of it passes here, whoever submitted it.

A run that is not approved makes a request and is postponed, which frees its slot and spends no
attempt. The `ApprovalMonitor` sends the request on, and wakes or ends the task.
"""

import logging
import re
import secrets
import time
from functools import partial
from hashlib import blake2b

from msgspec.structs import asdict

from shoal.board import Transaction, encode
from shoal.tasks import Retry, Task
from shoal.tasks.record import TaskRecord
from shoal.tasks.store import RETRY_SECONDS, TRANSIENT_ERRORS
from shoald.executor._failures import FOR_THE_RULES, QUOTED_CHARACTERS, is_decision
from shoald.kinds import Action
from shoald.kinds.action import ActionInput
from shoald.pipeline.settings import Delivery
from shoald.process import approval_keys
from shoald.process.approval_keys import ApprovalRequest
from shoald.process.context import Context
from shoald.process.terminal import printable

MAX_WAITING = 32  # requests for one action; its further runs wait for their turn
_UNTIL_WOKEN_SECONDS = 1000 * 86400.0  # far longer than any pause that an action asks for
_DESCRIBED_CHARACTERS = 2000
_PLAIN_ID = re.compile(r"\w[\w.:/-]{0,63}", re.ASCII)  # safe to paste into a shell

log = logging.getLogger(__name__)


def settings_digest(delivery: Delivery) -> str:
    """Of what the action does. The fields that every kind has only say when, and how often."""
    own = {k: v for k, v in asdict(delivery.action).items() if k not in Action.__struct_fields__}
    return _digest(ascii((delivery.action.kind, own, delivery.code)).encode())


def _digest(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()


def waits_at_gate(task: TaskRecord) -> bool:
    """Whether the gate has postponed it. A backoff, or an action's own `Retry`, is shorter."""
    pause = task.ready_at - task.started if task.started else 0.0
    return task.state == "ready" and pause > _UNTIL_WOKEN_SECONDS / 2


def perform_if_approved(context: Context, delivery: Delivery, task: Task) -> object:
    # A run that has asked once goes by the answer, even if a reload has changed `when` since.
    is_needed = delivery.action.needs_approval(ActionInput(task, delivery.templates))
    if not (is_needed or task.id in context.board.get(approval_keys.REQUESTS, {})):
        return delivery.perform(context, task)
    if context.dry_run:
        log.info("dry run: %s would wait for approval", delivery.name, extra={"task_id": task.id})
        return delivery.perform(context, task)
    request = _request_for(context, delivery, task)
    try:
        is_approved = context.board.transact(partial(_enter, request, task.attempt))
    except TRANSIENT_ERRORS as error:
        log.warning("%s cannot ask for approval yet: %s", delivery.name, error)
        raise Retry(RETRY_SECONDS) from None
    if not is_approved:
        raise Retry(_UNTIL_WOKEN_SECONDS)
    try:
        return delivery.perform(context, task)
    except Retry:
        context.board.transact(partial(_allow_again, task))
        raise


def _request_for(context: Context, delivery: Delivery, task: Task) -> ApprovalRequest:
    """Raises Permanent if the run would, so that nobody is asked about what cannot be done."""
    given, approve, now = (
        ActionInput(task, delivery.templates),
        delivery.action.approve,
        time.time(),
    )
    assert approve
    id = task.id if _PLAIN_ID.fullmatch(task.id) else secrets.token_hex(8)
    would = printable(context.hide(delivery.action.describe(given)))
    if (more := len(would) - _DESCRIBED_CHARACTERS) > 0:
        rest = f"and {more:,} more characters: `shoal tasks show` has the payload"
        would = f"{would[:_DESCRIBED_CHARACTERS]}… ({rest})"
    is_decided = is_decision(task.payload, task.id)
    return ApprovalRequest(
        id=id,
        task=task.id,
        action=delivery.name,
        via=approve.via,
        would=would,
        message=printable(context.hide(given.message)[:QUOTED_CHARACTERS]),
        decision={name: _text(given.record.get(name)) for name in FOR_THE_RULES}
        if is_decided
        else None,
        settings=settings_digest(delivery),
        payload=_digest(encode([task.payload, task.inputs])),
        asked=now,
        expires=now + approve.within,
    )


def _text(value: object) -> str | None:
    return None if value is None else str(value)[:QUOTED_CHARACTERS]


def _enter(new: ApprovalRequest, attempt: int, tx: Transaction) -> bool:
    """Whether this very run is approved. If it has no request, `new` is made."""
    requests = approval_keys.read(tx)
    if old := requests.get(new.task):
        if (old.settings, old.payload) != (new.settings, new.payload):
            if old.state in ("denied", "lapsed"):
                return False
            new.id = secrets.token_hex(8)  # so that an answer to the old one is refused
        elif old.state != "approved":
            return False
        elif attempt >= old.next_attempt:
            old.next_attempt = attempt + 1
            approval_keys.write(tx, requests)
            return True
    elif sum(each.action == new.action for each in requests.values()) >= MAX_WAITING:
        return False
    approval_keys.write(tx, requests | {new.task: new})
    return False


def _allow_again(task: Task, tx: Transaction) -> None:
    """The action has postponed itself, so its next attempt has the same number."""
    if task.id in (requests := approval_keys.read(tx)):
        requests[task.id].next_attempt = task.attempt
        approval_keys.write(tx, requests)

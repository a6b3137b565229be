"""The slow process: it gathers evidence and makes the rules' calls, and decides nothing."""

import logging
import threading
import time
from contextlib import suppress
from typing import Any

import msgspec

from shoal.decide import prompt
from shoal.decide.llm_queue import Evidence, LlmCall
from shoal.errors import BoardClosed
from shoald.config.rules import Llm
from shoald.decision._evidence import gather
from shoald.process import rule_keys
from shoald.process.context import Context

log = logging.getLogger(__name__)


def run(context: Context, llm: Llm) -> None:
    board = context.board
    with board.watch(rule_keys.QUESTION + "*", current=True) as questions, suppress(BoardClosed):
        context.on_stop(questions.close)
        context.ready()
        while not context.stopping.is_set():
            for change in questions.batch(1.0):
                if change.kind == "set":
                    id = change.key.removeprefix(rule_keys.QUESTION)
                    work = context, llm, id, LlmCall(*change.value)
                    threading.Thread(target=_answer, args=work, daemon=True).start()
            context.beat()


def _answer(context: Context, llm: Llm, id: str, call: LlmCall) -> None:
    with suppress(BoardClosed):
        if rule_keys.TAKEN + id in context.board:
            # The budget has paid for one call, and an earlier process made it.
            _reply(context, id, "the slow process was restarted during the call")
            return
        text, found = call.text, {}
        if call.evidence:
            found = gather(context, id, Evidence(*call.evidence), llm.timeout)
            text = prompt.with_evidence(text, found, llm.max_prompt)
        if not context.stopping.is_set() and _take(context, id):
            _call(context, llm, id, call._replace(text=text), found)


def _take(context: Context, id: str) -> bool:
    """Claim the one call that a question is due, unless it is answered or withdrawn."""

    def write(tx: Any) -> bool:
        if is_free := _is_open(tx, id) and rule_keys.TAKEN + id not in tx:
            tx.set(rule_keys.TAKEN + id, True)
        return is_free

    return context.board.transact(write)


def _call(context: Context, llm: Llm, id: str, call: LlmCall, found: dict[str, Any]) -> None:
    from shoald.llm import ask_verdict  # aiohttp is large, and an idle daemon never needs it

    began = time.monotonic()
    result, answer = ask_verdict(llm, call.text, call.actions, call.parameters)
    if isinstance(answer, str):
        answer = context.hide(answer)
        log.warning("%s", answer)
    _reply(context, id, msgspec.to_builtins(prompt.citing(answer, found)))
    context.metrics.count("llm_calls", result=result)
    context.metrics.observe("llm_response", time.monotonic() - began)


def _reply(context: Context, id: str, answer: object) -> None:
    def write(tx: Any) -> None:
        if _is_open(tx, id):
            tx.set(rule_keys.ANSWER + id, answer)

    context.board.transact(write)


def _is_open(tx: Any, id: str) -> bool:
    return rule_keys.QUESTION + id in tx and rule_keys.ANSWER + id not in tx

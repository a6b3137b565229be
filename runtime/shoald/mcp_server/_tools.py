"""The tools. Their signatures and docstrings are what an agent is shown."""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import chain, islice
from typing import Any

from shoal.board import Blackboard, Board, Entry
from shoal.decide.arguments import check_arguments, check_size
from shoal.decide.notice import abridged
from shoal.errors import BoardNotFound, ShoalError
from shoal.tasks import Task
from shoald import history, rule_client
from shoald.config import Config
from shoald.fields import nearest
from shoald.history.search import DECISION_TEXTS
from shoald.kinds.action import ActionInput
from shoald.mcp_server import _trial
from shoald.mcp_server._access import VisibleRules, allows, without_secrets
from shoald.process import approval_keys, keys, rule_keys
from shoald.queries.decisions import mentions

Record = dict[str, Any]

MAX_LISTED = 1000
MAX_MESSAGE = 4000
_STORED_DECISIONS = 10_000  # that one listing looks through
_PATIENCE_SECONDS = 5.0
_REQUESTS_KEPT = 256


class AgentTools:
    """The board is opened for each call, so the daemon may start after the server, or restart."""

    def __init__(self, config: Config) -> None:
        self._config, self._allowed = config, config.mcp

    def list_keys(self, pattern: str = "*", limit: int = 100) -> Record:
        """List the keys that match a pattern such as "host.*", with a short form of each value."""
        with self._board() as board:
            names = self._readable(board, pattern)
            entries = board.read_many(names[: _checked(limit)]).values()
            return {"total": len(names), "keys": [self._shown(each, 200, 16) for each in entries]}

    def read_key(self, key: str) -> Record:
        """Read a key's latest value, and when it was written."""
        self._check_readable(key)
        with self._board() as board:
            if (entry := board.read(key)) is None:
                raise ShoalError(f'there is no key "{key}"{nearest(key, self._readable(board))}')
            return self._shown(entry, 20_000, 1000)

    def key_history(self, key: str, limit: int = 100) -> Record:
        """Read a key's latest writes, oldest first. A key that keeps no history has one."""
        self._check_readable(key)
        with self._board() as board:
            entries = _writes(board, key)[-_checked(limit) :]
            return {"history": [self._shown(entry, 2000, 64) for entry in entries]}

    def list_rules(self) -> Record:
        """List the running rules, each with its condition, its actions and what is firing."""
        with self._rules() as (board, visible):
            states: dict[str, list[Record]] = {}
            for row in rule_client.rule_states(board):
                if visible.has_instance(row["rule"], row["key"]) and row["state"] != "quiet":
                    states.setdefault(row.pop("rule"), []).append(row)
            listed = [
                {
                    "rule": name,
                    "when": rule.condition,
                    "actions": rule.runs,
                    "active": states.get(name, [])[:100],
                }
                for name, rule in islice(visible.rules.items(), MAX_LISTED)
            ]
            return {"total": len(visible.rules), "rules": listed}

    def decisions(
        self,
        rule: str | None = None,
        outcome: str | None = None,
        limit: int = 20,
        text: str | None = None,
    ) -> Record:
        """List decisions, newest first: all, or those of one rule, or with an outcome such as
        "act", "held", "silence", "resolved", "failed", "waiting", "denied" or "lapsed", or with
        some text in their message, inputs or arguments."""
        with self._rules() as (board, visible):
            wanted = (
                record
                for record in self._all_decisions(board, rule)
                if rule in (None, record["rule"]) and outcome in (None, record["outcome"])
            )
            shown = filter(None, map(visible.shown, wanted))
            # In what the agent is shown, so that a search cannot spell out a secret.
            hidden = (without_secrets(self._config, record) for record in shown)
            found = (each for each in hidden if not text or mentions(each, DECISION_TEXTS, text))
            return {"decisions": list(islice(found, _checked(limit)))}

    def why(self, subject: str) -> Record:
        """Explain a decision, given its id, or why a rule is or is not firing, given its name."""
        with self._rules() as (board, visible):
            if subject in visible.rules:
                instances = [
                    each
                    for each in rule_client.explain_rule(board, subject)
                    if visible.has_instance(subject, each["key"])
                ]
                instances.sort(key=lambda each: each["state"] != "firing")
                latest = self.decisions(subject, limit=5)
                return {"rule": subject, "instances": instances[:100], **latest}
            record = rule_client.find_decision(board, subject)
            if not (shown := record and visible.shown(record)):
                hint = nearest(subject, visible.rules)
                raise ShoalError(f'there is no rule or decision "{subject}" that you may see{hint}')
            return shown

    def backtest(self, rule: Record, rows: list[Record] | None = None) -> Record:
        """Try a rule on a virtual clock, and return its decisions. Nothing runs or changes.

        `rule` has the fields of a [[rule]] table, as in {"when": "avg_over(cpu, '5m') > 90",
        "for": "2m", "message": "cpu is {cpu}"}. Give it an "action" of the config to see that
        action's limits. Each of `rows` has a "time" and values by key, as in
        {"time": "2026-07-01T12:00:00", "cpu": 97}. Without `rows`, it is tried on the history
        that the board has of the keys that it reads.
        """
        pipeline = _trial.compile_trial(self._config, rule)
        if rows:
            return _trial.run_trial(pipeline, _trial.steps_of_rows(rows, self._config.zone))
        (tried,), followed = pipeline.config.rule, pipeline.followed
        with self._board() as board:
            names = filter(followed.includes, self._readable(board))
            entries = chain.from_iterable(_writes(board, name) for name in names)
            steps = _trial.steps_of_history(self._config, entries)
        if not steps:
            raise ShoalError(f"no key that you may read has a value for {tried.name}: give `rows`")
        return _trial.run_trial(pipeline, steps)

    def set_key(self, key: str, value: Any, ttl: float | None = None) -> Record:
        """Write a key, which expires after `ttl` seconds if that is given. Rules may act on it."""
        if not allows(self._allowed.write, key):
            raise ShoalError(f'"{key}" is not among the keys that [mcp] write allows')
        with self._board() as board:
            return {"key": key, "version": board.set(key, value, ttl=ttl)}

    def run_action(self, action: str, message: str = "", arguments: Record | None = None) -> Record:
        """Ask for one run of an action, and return the decision on it.

        Give it a message, and if it has parameters, their values in `arguments`.

        Its outcome is "act" if the action was started, "held" if a limit stopped it, which is
        final, or "waiting" if a person must approve it first. Give its id to `why` to follow it.
        """
        if action not in self._allowed.actions:
            allowed = ", ".join(self._allowed.actions)
            raise ShoalError(f'"{action}" is not among the actions that [mcp] allows: {allowed}')
        declared, arguments = self._config.action[action], dict(arguments or {})
        check_size(arguments)
        check_arguments(action, declared.schema, arguments)
        if declared.schema and not message:
            message = f"{action} {json.dumps(arguments, ensure_ascii=False)}"[:MAX_MESSAGE]
        request: Record = {"message": message, "arguments": arguments}
        if declared.event_name in arguments:
            request["event"] = arguments.pop(declared.event_name)
        if not 0 < len(message.strip()) <= len(message) <= MAX_MESSAGE:
            raise ShoalError(f"a message has 1 to {MAX_MESSAGE:,} characters")
        with self._rules() as (board, visible):
            if keys.DAEMON not in board:
                raise ShoalError("the daemon is not running, so no action can run")
            if rule_keys.AGENT_RULE + action not in rule_keys.rule_names(board):
                raise ShoalError(f'the running daemon\'s [mcp] does not allow "{action}"')
            record = _decide(board, action, request)
            if record["outcome"] == "act" and declared.approve:
                task = Task(record["id"], action, record | request)
                if declared.needs_approval(ActionInput(task, declared.compile_templates())):
                    record = _once_asked(board, record)
            return visible.shown(record) or {}

    @contextmanager
    def _board(self) -> Iterator[Board]:
        try:
            board = Blackboard(self._config.name, create=False)
        except BoardNotFound:
            raise ShoalError(f'the daemon "{self._config.name}" is not running') from None
        with board:
            yield board

    @contextmanager
    def _rules(self) -> Iterator[tuple[Board, VisibleRules]]:
        with self._board() as board:
            policy = rule_client.running_policy(board)
            with rule_client.own_functions_of(board, policy):
                yield board, VisibleRules(self._allowed, policy)

    def _readable(self, board: Board, pattern: str = "*") -> list[str]:
        return sorted(key for key in board.keys(pattern) if allows(self._allowed.read, key))

    def _check_readable(self, key: str) -> None:
        if not allows(self._allowed.read, key):
            raise ShoalError(f'"{key}" is not among the keys that [mcp] read allows')

    def _shown(self, entry: Entry, characters: int, items: int) -> Record:
        """Secrets are hidden before a value is cut, or half of one might be left."""
        value = abridged(without_secrets(self._config, entry.value), characters, items, depth=8)
        written = datetime.fromtimestamp(entry.time, self._config.zone).isoformat()
        return {"key": entry.key, "value": value, "version": entry.version, "time": written}

    def _all_decisions(self, board: Board, rule: str | None) -> Iterator[Record]:
        """Those on the board, and then the older ones in the history."""
        recent = rule_client.recent_decisions(board)
        yield from recent
        seen = {record["id"] for record in recent}
        stored = history.find_decisions(self._config.state_dir, rule=rule, limit=_STORED_DECISIONS)
        yield from (record for record in stored if record["id"] not in seen)


def _checked(limit: int) -> int:
    if not 1 <= limit <= MAX_LISTED:
        raise ShoalError(f"limit is 1 to {MAX_LISTED:,}")
    return limit


def _writes(board: Board, key: str) -> list[Entry]:
    return board.history(key) or list(filter(None, [board.read(key)]))


def _decide(board: Board, action: str, request: Record) -> Record:
    """Write the event that the action's rule fires for, and wait for its decision."""
    key, id, seen = (
        rule_keys.AGENT + action,
        secrets.token_hex(8),
        board.version(rule_keys.DECISIONS),
    )
    board.declare(key, history=_REQUESTS_KEPT)
    board.set(key, {"id": id, **request})
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with suppress(TimeoutError):
        while True:
            board.wait(rule_keys.DECISIONS, after=seen, timeout=_left(deadline))
            for entry in board.history(rule_keys.DECISIONS, after=seen):
                record, seen = dict(entry.value), entry.version
                if record["trace"]["key"] == key and rule_keys.request_id(record) == id:
                    return record
            if not _left(deadline):
                break
    raise ShoalError(
        "the request is queued, and not yet decided: look in `decisions`, do not repeat it"
    )


def _once_asked(board: Board, record: Record) -> Record:
    """The decision with its request for approval. One that waits for its turn has none yet."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with suppress(TimeoutError):
        while _left(deadline):
            seen = board.version(approval_keys.REQUESTS)
            shown = approval_keys.with_approval(record, approval_keys.approvals(board))
            if "approval" in shown:
                return shown
            board.wait(approval_keys.REQUESTS, after=seen, timeout=_left(deadline))
    return record | {"outcome": "waiting"}


def _left(deadline: float) -> float:
    return max(0.0, deadline - time.monotonic())

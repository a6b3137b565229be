"""Queries and commands for running rules, through the board: for the CLI and the observer."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path
from typing import Any

import msgspec

from shoal import time_limit
from shoal.board import Board
from shoal.decide import own_functions
from shoal.decide.engine import Engine
from shoal.decide.explain import explain, explain_digest
from shoal.decide.governor import ANNOYANCE, EVERYTHING
from shoal.decide.instance import QUIET, Firing, load_firings, load_states, load_values
from shoal.decide.policy import Policy
from shoal.decide.rule import Rule
from shoal.decide.saved_state import SavedState, without_quiet_values
from shoal.decide.topic_history import TOPIC_GROUP
from shoal.errors import ShoalError
from shoald import history
from shoald.fields import nearest
from shoald.history.search import SHORTEST_PREFIX
from shoald.process import action_keys, approval_keys, rule_keys
from shoald.process import keys as daemon_keys
from shoald.process.zones import machine_zone_name, zone_named

Record = dict[str, Any]

MAX_WHO = 100


def running_policy(board: Board) -> Policy:
    if not rule_keys.has_state(board):
        raise ShoalError(f'no rules have run on the board "{board.name}": start `shoal run`')
    return msgspec.json.decode(board[rule_keys.POLICY][0], type=Policy)


def recent_decisions(board: Board) -> list[Record]:
    """Newest first."""
    entries, errors = board.history(rule_keys.DECISIONS), action_keys.failed_decisions(board)
    records = [action_keys.with_failure(entry.value, errors) for entry in reversed(entries)]
    approvals = approval_keys.approvals(board)
    records = [approval_keys.with_approval(record, approvals) for record in records]
    return action_keys.with_retries(board, records)


def find_decision(board: Board, id: str) -> Record | None:
    """By its id or a prefix of that. From the board, the history, or a topic's last few.

    The id of its request for approval will do too, which differs once a reload has replaced that.
    """
    requests = approval_keys.tasks_by_request(board)
    id = requests.get(id, id)
    paths = board.get(daemon_keys.PATHS)
    state_dir = Path(paths["state_dir"]) if paths else None
    recent = {record["id"]: record for record in reversed(recent_decisions(board))}
    if id in recent:
        return recent[id]
    if state_dir and (found := history.find_decision(state_dir, id)):
        return approval_keys.with_approval(found, approval_keys.approvals(board))
    topics = rule_keys.read_state(board, TOPIC_GROUP).values()
    known: dict[str, Record] = {entry["id"]: entry for entries in topics for entry in entries}
    if id in known or len(id) < SHORTEST_PREFIX:
        return known.get(id)
    ids = [each for each in (*recent, *known) if each.startswith(id)]
    ids += [
        task for request, task in requests.items() if request.startswith(id) and request != task
    ]
    ids += history.find_decision_ids(state_dir, id) if state_dir else []
    return find_decision(board, history.only_id(id, ids, "decisions")) if ids else None


def feedback(board: Board, decision_id: str, kind: str) -> Record:
    """Returns the decision that it was about."""
    if kind not in ANNOYANCE:
        raise ShoalError(f"feedback is like, dismiss or dislike, not {kind!r:.40}")
    running_policy(board)
    if (record := find_decision(board, decision_id)) is None:
        raise ShoalError(f"there is no decision {decision_id!r:.40}: `shoal why` lists recent ones")
    board.set(rule_keys.INBOX, ["feedback", record, kind])
    return record


def mute(board: Board, topic: str | None, seconds: float) -> None:
    """Hold the notices of a topic, of a rule, or of everything. Zero seconds lifts the mute."""
    running_policy(board)
    board.set(rule_keys.INBOX, ["mute", topic or EVERYTHING, float(seconds)])


def acknowledge(board: Board, rule: str, who: str, key: str | None = None) -> list[str | None]:
    """Acknowledge what the rule is firing for now, or one key of that. Returns those keys.

    A firing that begins after this look is not acknowledged. If there is nothing to acknowledge,
    a ShoalError says why.
    """
    rules = {each.name: each for each in running_policy(board).rules}
    if rule not in rules:
        raise ShoalError(f'there is no rule "{rule}"{nearest(rule, rules)}')
    if not 0 < len(who := who.strip()) <= MAX_WHO or not who.isprintable():
        raise ShoalError(f"say who acknowledges it, in 1 to {MAX_WHO} printable characters")
    every = firings(board, rules[rule])
    chosen = {name: firing for name, firing in every.items() if key in (None, name)}
    if not (pending := {name: each for name, each in chosen.items() if not each.acknowledged}):
        if people := sorted(
            {each.acknowledged[0] for each in chosen.values() if each.acknowledged}
        ):
            why = f"{rule} is already acknowledged, by {', '.join(people[:5])}"
        elif rules[rule].on == "each":
            why = f"{rule} acts for each event, and never stays firing"
        else:
            why = f"{rule} is not firing" + (f' for "{key}"' if key else "")
            why += f", only for {', '.join(sorted(every)[:5])}" * any(every)
        raise ShoalError(f"there is nothing to acknowledge: {why}")
    latest = max(firing.since for firing in pending.values())
    board.set(rule_keys.INBOX, ["ack", rule, key or None, who, float(latest)])
    return [name or None for name in sorted(pending)]


def firings(board: Board, rule: Rule) -> dict[str, Firing]:
    return load_firings(rule, SavedState(rule_keys.read_state(board, "firing")))


def instance_keys(board: Board, rule: Rule) -> set[str]:
    """The values of `by` that the rule holds now, or the keys of its `for_each`."""
    kinds = (rule_keys.read_state(board, kind) for kind in ("value", "pending", "firing"))
    saved = SavedState({name: entry for kind in kinds for name, entry in kind.items()})
    return load_values(rule, saved).union(board.keys(rule.for_each) if rule.for_each else ())


def rule_states(board: Board) -> list[Record]:
    """A row for each rule, and one for each key of a `for_each` that is not quiet."""
    if not rule_keys.has_state(board):
        return []
    saved = SavedState(
        rule_keys.read_state(board, "pending") | rule_keys.read_state(board, "firing")
    )
    rows, skew = [], rule_keys.steady_clock(board, {}).skew
    for rule in running_policy(board).rules:
        states = load_states(rule, saved) or {"": (QUIET, None)}
        rows += [
            {
                "rule": rule.name,
                "key": key or None,
                "state": state.value,
                "since": since and since + skew,
            }
            for key, (state, since) in sorted(states.items())
        ]
    return rows


def own_functions_of(
    board: Board, policy: Policy, to_evaluate: str | None = None
) -> AbstractContextManager[None]:
    """A block in which the running rules can be parsed.

    The app's file is imported only if the rule `to_evaluate` names one of its functions.
    """
    words = {w for r in policy.rules if r.name == to_evaluate for w in re.findall(r"\w+", repr(r))}
    code: dict[str, Callable[..., Any]] = {}
    lack = "the app's functions were not loaded"
    if words & policy.functions.keys():
        try:
            code = _load_functions(Path(board[daemon_keys.PATHS]["config"]), policy)
        except (ShoalError, OSError) as error:
            lack = f"the app's functions cannot be tried here: {error}"

    def find(call: str) -> Callable[..., Any]:
        if call not in code:
            raise ShoalError(lack)
        return code[call]

    return own_functions.available(policy.functions, find)


def _load_functions(path: Path, policy: Policy) -> dict[str, Callable[..., Any]]:
    from shoald.config.app_source import AppSource
    from shoald.config.declaration import declared_in

    if path.stat().st_uid not in (0, os.geteuid()):
        raise ShoalError(f"{path} is another user's")
    with redirect_stdout(sys.stderr):
        app = declared_in(AppSource.installed or AppSource.copy(path))
    if app.functions != policy.functions:
        raise ShoalError(f"they have been edited since the daemon loaded {path.name}")
    return app.code


def explain_rule(
    board: Board, name: str, limit: int | None = None, key: str | None = None
) -> list[Record]:
    """Each instance, that of `key`, or the `limit` most active, by a copy of the engine."""
    engine = _engine_copy(board, name)
    instances = [each for each in engine.rules[name].instances.values() if key in (None, each.key)]
    if limit is not None:
        instances.sort(key=lambda each: (not each.firing, not each.has_progress))
    with time_limit.enforced():
        return [explain(engine, instance) for instance in instances[:limit]]


def next_digest(board: Board) -> Record:
    return explain_digest(_engine_copy(board, None))


def _engine_copy(board: Board, name: str | None) -> Engine:
    """It has the keys that all rules name, and those of one rule's `for_each`."""
    policy, saved = running_policy(board), rule_keys.read_state(board)
    if not any(rule.by for rule in policy.rules if rule.name == name):
        saved = without_quiet_values(saved)
    clock = rule_keys.steady_clock(board, saved)
    now = clock.now()
    zone = zone_named(board[rule_keys.POLICY][1] or machine_zone_name())
    with own_functions_of(board, policy, to_evaluate=name):
        engine = Engine(policy, zone, now, saved, skew=clock.skew)
    glob = name and engine.rules[name].rule.for_each
    followed = [*engine.keys, *(board.keys(glob) if glob else ())]
    entries = board.read_many(followed).values()
    engine.start((e.key, e.value, e.version, clock.of(e.time), "restore", 0) for e in entries)
    for entry in entries:  # The saved time of a write holds only until there is a later one.
        cached = engine.cache.by_key.get(entry.key)
        if cached and entry.version != board.get(rule_keys.cursor_key(entry.key)):
            cached.time = clock.of(entry.time)
    engine.clock.now = now
    return engine

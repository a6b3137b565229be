"""The running rules as people ask about them, and what their commands will do, in words."""

import time
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice

from shoal.board import Board
from shoal.decide.expression import Expression
from shoal.decide.governor import EVERY_RULE
from shoal.decide.policy import Policy
from shoal.decide.rule import Rule
from shoal.decide.unrouted import unrouted_entry
from shoal.errors import ShoalError
from shoal.units import format_duration
from shoald import rule_client
from shoald.fields import nearest
from shoald.process import keys as daemon_keys
from shoald.process import rule_keys
from shoald.process.capture_keys import failing_captures
from shoald.rule_client import Record

LISTED = 20
PATIENCE_SECONDS = 3.0
_LESSONS = {"like": "act on", "dismiss": "pass over, for a day,", "dislike": "pass over"}
_STATES = "firing", "pending", "quiet"


def summaries(board: Board) -> list[Record]:
    """A row for each rule, the firing first."""
    if not rule_keys.has_state(board):
        return []
    active: dict[str, list[Record]] = {}
    for row in rule_client.rule_states(board):
        active.setdefault(row["rule"], []).append(row)
    rows = []
    for rule in rule_client.running_policy(board).rules:
        own = active.get(rule.name, [])
        state = next((s for s in _STATES if any(row["state"] == s for row in own)), "quiet")
        alike = [row for row in own if row["state"] == state and state != "quiet"]
        firings = rule_client.firings(board, rule).values() if state == "firing" else ()
        rows.append(
            {
                "rule": rule.name,
                "when": rule.condition,
                "on": rule.on,
                "schedule": rule.schedule,
                "actions": rule.action_names,
                "state": state,
                "count": len(alike),
                "since": min((row["since"] for row in alike if row["since"]), default=None),
                "unacknowledged": sum(not firing.acknowledged for firing in firings),
            }
        )
    return sorted(rows, key=lambda row: _STATES.index(row["state"]))


def holds(board: Board) -> list[Record]:
    """Each mute and dislike that is in force. A mute of everything has no topic."""
    saved = board.get_many([rule_keys.state_key(name) for name in ("mutes", "dislikes")])
    skew = rule_keys.steady_clock(board, {}).skew if saved else 0.0
    return [
        {"kind": name.removesuffix("s"), "topic": topic or None, "until": end + skew}
        for name, ends in filter(None, saved.values())
        for topic, end in sorted(ends.items())
        if end + skew > time.time()
    ]


def rules_with(board: Board, key: str) -> list[str]:
    """Those that have an instance for it now, or have lately decided on one."""
    decided = {r["rule"] for r in rule_client.recent_decisions(board) if r.get("key") == key}
    return [
        rule.name
        for rule in rule_client.running_policy(board).rules
        if (rule.by or rule.for_each)
        and (rule.name in decided or key in rule_client.instance_keys(board, rule))
    ]


def suggestion(board: Board, word: str) -> str:
    """The end of a message about a word that names no rule. It never offers another value."""
    rules = rule_client.running_policy(board).rules
    if names := rules_with(board, word):
        return (
            f'; for that value write "{names[0]}:{word}", or "{EVERY_RULE}:{word}" for every rule'
        )
    name, colon, key = word.partition(":")
    if near := get_close_matches(name[:100], [rule.name for rule in rules], n=1):
        return f'; did you mean "{near[0]}{colon}{key}"?'
    if not colon and any(rule.by or rule.for_each for rule in rules):
        return f'; a value of `by` or `for_each` is named as in "{EVERY_RULE}:{word}"'
    return ""


def about_unseen(board: Board, name: str, key: str) -> str | None:
    """Raise if the rule has no instances. Return a caution if it has none for `key` now."""
    rules = rule_client.running_policy(board).rules
    rules = tuple(r for r in rules if name in (EVERY_RULE, r.name) and (r.by or r.for_each))
    who = "no rule has" if name == EVERY_RULE else f"{name} has no"
    if not rules:
        raise ShoalError(f'{who} `by` or `for_each`, so there is no instance "{key}"')
    known = {each for rule in rules for each in rule_client.instance_keys(board, rule)}
    names = {rule.name for rule in rules}
    known |= {
        r["key"] for r in rule_client.recent_decisions(board) if r["rule"] in names and r["key"]
    }
    if key in known:
        return None
    near = get_close_matches(key[:200], islice(known, 10_000), n=1, cutoff=0.85)
    who = "no rule has" if name == EVERY_RULE else f"{name} has not"
    return f'{who} seen "{key}" lately' + "".join(
        f', only "{each}", which is like it' for each in near
    )


def unrouted_warning(board: Board, rule: Rule) -> str | None:
    """If the rule's key has been written, but never with a value of its `by`."""
    stored = board.get(rule_keys.state_key(unrouted_entry(rule.name)))
    return str(stored[1][-1]) if stored and rule.by else None


def blind_spots(board: Board, rule: Rule) -> list[str]:
    """A line for each failing capture that the rule reads."""
    if not (failing := failing_captures(board)):
        return []
    with rule_client.own_functions_of(board, rule_client.running_policy(board)):
        keys = {
            key
            for text in (rule.when, rule.clear, rule.by)
            if text
            for key in Expression(text).keys
        }
    read = {key.partition(".")[0] for key in (*keys, *rule.triggers, rule.for_each or "")}
    return [
        f"the capture {name} is failing: {last['message']}"
        for name, last in failing.items()
        if name in read
    ]


def check_topic(board: Board, topic: str) -> str | None:
    """Raise if nothing can have the topic. Return a warning if only nothing has had it yet."""
    policy = rule_client.running_policy(board)
    rules = {rule.name: rule for rule in policy.rules}
    topics = {record["topic"] for record in rule_client.recent_decisions(board)}
    topics |= {rule.topic for rule in policy.rules}
    if topic in rules or topic in topics or (topic == "digest" and policy.governor.digest):
        return None
    name, _, key = topic.partition(":")
    rule, has_own_topics = rules.get(name), any(rule.topic for rule in policy.rules)
    if key and (name == EVERY_RULE or (rule and (rule.by or rule.for_each or not has_own_topics))):
        return about_unseen(board, name, key)
    unknown = f'no rule has the topic "{topic}"'
    if not has_own_topics:  # which are made as a rule fires
        raise ShoalError(unknown + suggestion(board, topic))
    own = [each for each in topics if each and each.partition(":")[0] not in rules]
    return f"{unknown} yet{nearest(topic, own) or suggestion(board, topic)}"


def mute_effect(board: Board, topic: str | None, seconds: float) -> str:
    """Ask before the command is sent, since the answer depends on the mutes in force."""
    what = f'"{topic}"' if topic else "everything"
    if not seconds:
        muted = [each["topic"] for each in holds(board) if each["kind"] == "mute" and topic]
        effect = "is unmuted" if not topic or topic in muted else "has no mute of its own to lift"
        left = [f'"{each}"' if each else "everything" for each in muted if each != topic]
        return f"{what} {effect}" + f"; still muted: {', '.join(left[:LISTED])}" * bool(left)
    policy = rule_client.running_policy(board)
    meant = {(topic or "").partition(":")[0]}
    meant |= {r.name for r in policy.rules if EVERY_RULE in meant and (r.by or r.for_each)}
    meant |= {r["rule"] for r in rule_client.recent_decisions(board) if r["topic"] == topic}
    muted = [
        rule for rule in policy.rules if not topic or rule.name in meant or rule.topic == topic
    ]
    effect = f"{what} is muted for {format_duration(seconds)}"
    if muted and not can_be_held(policy, muted):
        effect = f"muting {what} holds nothing"
    return effect + what_goes_on(policy, muted)


def feedback_effects(policy: Policy, record: Record) -> dict[str, str]:
    """What each kind of feedback on that decision does."""
    rules = [rule for rule in policy.rules if rule.name == record["rule"]]
    held = f'notices on "{record["topic"]}" that are not urgent are held for '
    held += format_duration(policy.governor.dislike)
    if rules and not can_be_held(policy, rules):
        held = f"the dislike is noted, but holds nothing of {record['rule']}"
    elif rules and rules[0].urgent:
        held = f"the dislike is noted, but {record['rule']} is urgent: only `shoal mute` holds it"
    effects = {
        "like": f"{record['rule']} has its full confidence",
        "dismiss": f"{record['rule']} is trusted less for a day",
        "dislike": held + what_goes_on(policy, rules),
    }
    if "case" in record and rules and rules[0].learn and not rules[0].urgent:
        for kind, lesson in _LESSONS.items():
            effects[kind] += f"; when it is unsure, it will {lesson} cases like this one"
    return effects


def can_be_held(policy: Policy, rules: Iterable[Rule]) -> bool:
    names = {name for rule in rules for name in _before_resolved(rule)}
    names |= {policy.actions[name].exhausted or name for name in names}
    return any(policy.actions[name].disturbs for name in names)


def what_goes_on(policy: Policy, rules: Iterable[Rule]) -> str:
    """The governor holds only the actions that disturb somebody."""
    names = {name for rule in rules for name in _before_resolved(rule)}
    if not (passing := sorted(name for name in names if not policy.actions[name].disturbs)):
        return ""
    listed = ", ".join(passing[:LISTED]) + " and others" * (len(passing) > LISTED)
    return f"; {listed} will still run, as only actions with `disturbs = true` are held"


def _before_resolved(rule: Rule) -> list[str]:
    return [*rule.action_names, *rule.actions, *([rule.escalate.action] if rule.escalate else [])]


def acknowledge(board: Board, rule: str, who: str, key: str | None) -> str:
    """Acknowledge a firing, wait for the rules to take that, and say what came of it."""
    keys = [each for each in rule_client.acknowledge(board, rule, who, key) if each]
    listed = ", ".join(keys[:LISTED]) + f" and {len(keys) - LISTED:,} more" * (len(keys) > LISTED)
    effect = f"{rule} is acknowledged by {who.strip()}" + f" for {listed}" * bool(keys)
    if not is_taken(board):
        return f"{effect}, once the rules run again"
    settings = next(each for each in rule_client.running_policy(board).rules if each.name == rule)
    now = rule_client.firings(board, settings)
    taken = [now[each] for each in keys or [""] if each in now and now[each].acknowledged]
    if not taken:
        raise ShoalError(f"there is nothing to acknowledge: {rule} has just cleared")
    is_late = any(each.escalation and each.escalation.sent is not None for each in taken)
    stopped = ["remind"] if settings.repeat else []
    stopped += ["escalate"] if settings.escalate and not is_late else []
    effect += f": this firing will not {' or '.join(stopped)}" * bool(stopped)
    return effect + "; it has already escalated" * is_late


def confirmed(board: Board, effect: str) -> str:
    return effect if is_taken(board) else f"{effect}, once the rules run again"


def is_taken(board: Board) -> bool:
    """Wait for the rules to take the latest command, so that what is said of it is true."""
    sent, cursor = board.version(rule_keys.INBOX), rule_keys.cursor_key(rule_keys.INBOX)
    deadline = time.monotonic() + PATIENCE_SECONDS * (daemon_keys.DAEMON in board)
    with suppress(TimeoutError):
        entry = board.read(cursor)
        while entry is None or entry.value < sent:
            left = max(0.0, deadline - time.monotonic())
            entry = board.wait(cursor, after=entry.version if entry else 0, timeout=left)
        return True
    return False

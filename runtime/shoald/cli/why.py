"""`shoal why`, `shoal ack`, `shoal feedback` and `shoal mute`."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shoal.errors import ShoalError
from shoald.cli._options import (
    DURATION,
    board_option,
    json_option,
    login_name,
    open_board,
    print_json,
    print_table,
    printable,
)
from shoald.process import keys as daemon_keys

if TYPE_CHECKING:
    from shoal.board import Board
    from shoal.decide.rule import Rule

Record = dict[str, Any]

_LISTED = 20


@click.command()
@click.argument("subject", metavar="[RULE[:VALUE]|ID|TEXT]", required=False)
@click.argument("value", metavar="", required=False)
@board_option
@json_option
def why(subject: str | None, value: str | None, board_name: str | None, as_json: bool) -> None:
    """Explain a decision, or why a rule is not firing now. Alone, list the latest decisions.

    VALUE is one value of the rule's `by`, or one key of its `for_each`, and '*:VALUE' is that in
    every rule. The first four or more characters of an ID will do, if no other id has them. Any
    other TEXT lists the latest decisions that have it in their message, inputs or arguments: as
    whole words, if any has it so.
    """
    from shoald import rule_client
    from shoald.queries import rules as queries

    board = open_board(board_name)
    policy = rule_client.running_policy(board)
    rules = {rule.name: rule for rule in policy.rules}
    if subject == "digest" and policy.governor.digest:
        digest = rule_client.next_digest(board)
        return print_json(digest) if as_json else _print(_about_digest(digest))
    if subject is None:
        latest = rule_client.recent_decisions(board)[:_LISTED]
        return print_json(latest) if as_json else _print_decisions(latest)
    name, key = _rule_and_value(subject, value)
    if name not in rules and not (name == "*" and key):
        if key or (record := rule_client.find_decision(board, subject)) is None:
            if value is None and (found := _search(board, subject)):
                return print_json(found) if as_json else _print_decisions(found)
            hint = queries.suggestion(board, subject)
            raise ShoalError(f'there is no rule or decision "{name}"{hint}')
        return print_json(record) if as_json else _print(_about_decision(record))
    unseen = key and queries.about_unseen(board, name, key)
    if name == "*" and unseen:
        raise ShoalError(unseen)
    for each in queries.rules_with(board, key) if name == "*" and key else [name]:
        _explain_rule(board, rules[each], key, as_json)
    if unseen and not as_json:
        _print([f"  {unseen}"])


def _rule_and_value(subject: str, value: str | None) -> tuple[str, str | None]:
    """From RULE:VALUE, as a notice's topic spells it, or from two words."""
    name, _, key = subject.partition(":") if value is None else (subject, "", value)
    return name, key or None


def _explain_rule(board: "Board", rule: "Rule", key: str | None, as_json: bool) -> None:
    from shoald import rule_client
    from shoald.queries.rules import blind_spots, unrouted_warning

    instances = rule_client.explain_rule(board, rule.name, key=key)
    latest = [
        record
        for record in rule_client.recent_decisions(board)
        if record["rule"] == rule.name and key in (None, record["key"], *record.get("group", ()))
    ][:5]
    unrouted = unrouted_warning(board, rule)
    warnings = blind_spots(board, rule) + ([unrouted] if unrouted else [])
    if as_json:
        found = {"instances": instances, "decisions": latest, "warnings": warnings}
        return print_json({"rule": rule.name, **found})
    if daemon_keys.DAEMON not in board:
        click.echo("The daemon is not running, so no rule can fire. This is how it was left.")
    for warning in warnings:
        _print([f"warning: {warning}"])
    if not instances:
        lack = f"no key matches {rule.for_each}" if key is None else "there is no such key"
        if unrouted:
            lack = "no write belongs to an instance"
        elif rule.by:
            lack = f"nothing is under way for {'that' if key else 'any'} value of {rule.by}"
        _print([f"{rule.name}{f' for {key}' if key else ''} is not firing: {lack}"])
    instances.sort(
        key=lambda instance: ["firing", "pending", "unknown", "quiet"].index(instance["state"])
    )
    for instance in instances[:_LISTED]:
        _print(_about_instance(instance))
    if len(instances) > _LISTED:
        click.echo(f"and {len(instances) - _LISTED} more keys: --json lists them all")
    if latest:
        click.echo()
        _print_decisions(latest)


def _search(board: "Board", text: str) -> list[Record]:
    from shoald.queries import decisions

    paths = board.get(daemon_keys.PATHS)
    state_dir = Path(paths["state_dir"] if paths else os.devnull)
    return decisions.search_words(board, state_dir, text, _LISTED)


def _print(lines: Iterable[str]) -> None:
    click.echo("\n".join(map(printable, lines)))


def _print_decisions(records: list[Record]) -> None:
    print_table(
        ["id", "time", "rule", "outcome", "action", "message", "because"],
        [
            (
                r["id"],
                r["time"][:19].replace("T", " "),
                r["rule"],
                r["outcome"],
                _actions_of(r),
                " ".join(r["message"][:100].split("\n")),
                " ".join(r["reason"][:100].split()) if r["reason"] != r["message"] else "",
            )
            for r in reversed(records)
        ],
    )


def _actions_of(record: Record) -> str:
    if record["outcome"] == "acknowledged":
        return ""
    return f"{record['action']}" + (f", so {record['exhausted']}" if "exhausted" in record else "")


def _inputs(inputs: Record) -> Iterator[str]:
    for name, value in inputs.items():
        yield f"  read     {name} = {json.dumps(value, ensure_ascii=False)}"


def _about_decision(record: Record) -> Iterator[str]:
    when = "; it was decided at" if "decided" in record else " at"
    yield f"{record['rule']}: {record['outcome']}{when} {record['time']}"
    yield f"  because  {record['reason']}"
    yield f"  score    {record['score']:.2f}, from the {record['system']} system"
    for name in ("error", "message", "wording", "topic", "action", "task", "until", "exhausted"):
        if record.get(name):
            yield f"  {name:<8} {record[name]}"
    for name, value in record.get("arguments", {}).items():
        yield f"  argument {name} = {json.dumps(value, ensure_ascii=False)}"
    for name, text in record.get("evidence", {}).items():
        yield f"  evidence {name} = {text}"
    if approval := record.get("approval"):
        yield f"  approval {_about_approval(approval)}"
    if record.get("group"):
        yield f"  group    {', '.join(record['group'])}"
    for case in record.get("cases", ()):
        by_model, when = case["source"] == "model", case["time"][:19].replace("T", " ")
        said = f"the model gave {case['score']}" if by_model else f"a person's {case['source']}"
        yield f"  case     {case['id']} at {when}, {said}: {case['message']}"
    yield from _inputs(record.get("inputs", {}))


def _about_approval(approval: Record) -> str:
    at = time.strftime("%F %T", time.localtime(approval["answered"] or approval["expires"]))
    if approval["state"] == "waiting":
        return f"waiting until {at}, for `shoal approve {approval['id']}` or `shoal deny`"
    by = f" by {approval['by']}" if approval["by"] else ""
    return f"{approval['state']}{by} at {at}"


def _about_digest(digest: Record) -> Iterator[str]:
    yield f"the next digest goes to {digest['action']} at {digest['due'][:16].replace('T', ' ')}"
    yield from (f"  now it would be held: {reason}" for reason in digest["held_by"])
    text = digest["message"] or "nothing has been held, so as yet there will be none"
    yield from (f"  {line}" for line in text.split("\n"))


def _about_instance(instance: Record) -> Iterator[str]:
    name = instance["rule"] + (f" for {instance['key']}" if instance["key"] else "")
    state = instance["state"]
    yield f"{name} is {state if state in ('firing', 'pending') else 'not firing'}"
    yield f"  when     {instance['when']}"
    yield from _inputs(instance["inputs"])
    yield from (f"  {line}" for line in instance["why"])


@click.command()
@click.argument("subject", metavar="RULE[:VALUE]")
@click.argument("value", metavar="", required=False)
@click.option("--by", "who", metavar="NAME", help="Who acknowledges it. Default: your login name.")
@board_option
def ack(subject: str, value: str | None, who: str | None, board_name: str | None) -> None:
    """Acknowledge a firing: no more reminders, and no escalation.

    VALUE is one value of the rule's `by`, or one key of its `for_each`, and '*:VALUE' is that in
    every rule.

    The firing's first notice, if it is still held, and its resolved notice are sent as usual. The
    acknowledgement is recorded as a decision with the outcome `acknowledged`. If there is nothing
    to acknowledge, this says why and exits with 2.
    """
    from shoald import rule_client
    from shoald.queries import rules

    board, who = open_board(board_name), login_name() if who is None else who
    name, key = _rule_and_value(subject, value)
    known, names = rule_client.running_policy(board).rules, [name]
    if name == "*" and key:
        firings = {rule.name: rule_client.firings(board, rule).get(key) for rule in known}
        if not (names := [n for n, each in firings.items() if each and not each.acknowledged]):
            raise ShoalError(f'there is nothing to acknowledge: no firing for "{key}" awaits that')
    elif all(rule.name != name for rule in known):
        raise ShoalError(f'there is no rule "{name}"{rules.suggestion(board, subject)}')
    for each in names:
        _print([rules.acknowledge(board, each, who, key)])


@click.command()
@click.argument("decision_id", metavar="ID")
@click.argument("kind", type=click.Choice(["like", "dismiss", "dislike"]))
@board_option
def feedback(decision_id: str, kind: str, board_name: str | None) -> None:
    """Say what you thought of a notice. A dislike holds its topic's notices for days.

    A like ends the rule's run of dismissals, and any dislike of the topic.

    A dismissal multiplies the rule's `confidence` by 0.9 for a day. Under 0.7, the rule needs the
    LLM's consent. With no LLM it still acts, unless it has fallback = "silence".

    A dislike lasts as long as `[governor] dislike` says. It holds neither an urgent rule nor an
    action that disturbs nobody.

    Feedback also sets the wait before the next notice (`shoal help governor.gap`), and teaches a
    rule that has `learn`. A program can give it for the latest notice that was sent, by writing the
    word to the key `user.feedback`.
    """
    from shoald import rule_client
    from shoald.queries import rules

    board = open_board(board_name)
    record = rule_client.feedback(board, decision_id, kind)
    effects = rules.feedback_effects(rule_client.running_policy(board), record)
    _print([rules.confirmed(board, effects[kind])])


@click.command()
@click.argument("topic", metavar="[RULE[:VALUE]|TOPIC]", required=False)
@click.argument("value", metavar="", required=False)
@click.option("--for", "seconds", type=DURATION, default="24h", help="How long. Default: 24h.")
@click.option("--off", is_flag=True, help="Lift the mute; with no TOPIC, lift them all.")
@board_option
def mute(
    topic: str | None, value: str | None, seconds: float, off: bool, board_name: str | None
) -> None:
    """Hold the notices of a rule or on a topic, or all of them, even the urgent.

    VALUE is one value of the rule's `by`, such as a host, or one key of its `for_each`.
    '*:VALUE' mutes it in every rule.

    Actions that disturb nobody still run, and this names them. Resolved notices are still sent.
    """
    from shoald import rule_client
    from shoald.queries import rules

    board, seconds = open_board(board_name), 0.0 if off else seconds
    topic = f"{topic}:{value}" if value else topic
    if topic and not off and (warning := rules.check_topic(board, topic)):
        click.echo(printable(f"shoal: warning: {warning}"), err=True)
    effect = rules.mute_effect(board, topic, seconds)
    rule_client.mute(board, topic, seconds)
    _print([rules.confirmed(board, effect)])

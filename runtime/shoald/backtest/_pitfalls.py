"""Configs that work as written, and yet leave somebody untold or misled."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase

from shoal.decide.expression import Expression, has_window
from shoal.decide.rule import Rule
from shoal.decide.scope import INTERACTION, IT
from shoal.units import HOUR, parse_duration
from shoald.config import Config

_ALLOWANCES = "per_hour", "per_day", "per_topic", "gap"
_MORNING_MINUTES = 180  # a digest this soon after quiet hours is meant to sum up the night
_SMALL_NUMBER = 100  # of days, hours or minutes


def of_rule(rule: Rule, config: Config, events: frozenset[str]) -> Iterator[str]:
    when = Expression(rule.condition).tree
    yield from _of_exhausted(rule, config)
    yield from _of_share(rule, when)
    yield from _of_sum(rule, when, events)
    yield from _of_ages(rule, when, config)
    yield from _of_units(when, config)


def of_governor(config: Config) -> Iterator[str]:
    governor, actions = config.governor, config.action
    for name, action in actions.items():
        if action.recipient != "default" and not action.disturbs:
            yield f"action.{name}: `recipient` does nothing without `disturbs = true`"
        if not (action.rationed or action.disturbs):
            yield f"action.{name}: `rationed` does nothing without `disturbs = true`"
    given = [name for name in config.governor_fields if name != "digest"]
    given = [name for name in given if getattr(governor, name) and name != "urgent_per_hour"]
    unhurried = [name for rule in config.rule if not rule.urgent for name in rule.runs]
    unhurried += [*config.mcp.actions, *filter(None, (a.on_failure for a in actions.values()))]
    unhurried += [*filter(None, (actions[name].exhausted for name in unhurried))]
    guarded = [actions[name] for name in unhurried if actions[name].disturbs]
    idle = [name for name in given if name in _ALLOWANCES]
    if given and config.rule and not guarded:
        hooks = [name for name in dict.fromkeys(unhurried) if actions[name].kind == "webhook"]
        remedy = "set it in those that reach a person" if unhurried else "every rule is urgent"
        remedy += f", such as [action.{hooks[0]}]" if hooks else ""
        yield (
            f"governor: nothing is held by {', '.join(given)}, since that takes a rule that is not "
            f"urgent, and an action with `disturbs = true`: {remedy}"
        )
    elif idle and guarded and not any(action.rationed for action in guarded):
        yield f"governor: nothing is held by {', '.join(idle)}, because of `rationed = false`"
    elif (digest := governor.digest) and governor.quiet_hours:
        end = governor.quiet_minutes()[1]
        is_guarded = digest.action in unhurried and actions[digest.action].disturbs
        if is_guarded and 0 < (digest.minute_of_day - end) % 1440 <= _MORNING_MINUTES:
            at = f"{end // 60:02}:{end % 60:02}"
            yield (
                f"governor.digest: what is still firing at {at}, when quiet hours end, is sent one "
                f'by one before it: for one message, write at = "{at}", or end them at {digest.at}'
            )


def _of_exhausted(rule: Rule, config: Config) -> Iterator[str]:
    for name in rule.action_names:
        at_limit = rule.escalate.action if rule.escalate and not rule.escalate.after else None
        exhausted = config.action[name].exhausted or (config.action[name].limit and at_limit)
        if not exhausted or config.action[name].disturbs or rule.on == "each":
            continue
        if not (rule.repeat or (rule.escalate and not at_limit)):
            yield (
                f"{name} runs once in a firing, so if that does not help, its limit is not reached "
                f'and {exhausted} never runs: add repeat = "5m"'
            )
        is_told = exhausted in (*rule.action_names, rule.escalate and rule.escalate.action)
        if exhausted in rule.resolved_names and not is_told:
            yield (
                f'{exhausted} hears "Resolved" after each {name} that helps, of which it was never '
                "told: in place of `exhausted`, give the rule "
                f'escalate = {{ action = "{exhausted}" }}'
            )


def _of_share(rule: Rule, when: ast.expr) -> Iterator[str]:
    """A floor under a share is false once the traffic stops, however bad the share was."""
    is_followed_up = rule.resolved or rule.escalate
    if rule.clear or not is_followed_up or not isinstance(when, ast.BoolOp):
        return
    shares = [part for part in when.values if _has_share(part)]
    floors = [part for part in when.values if part not in shares and _is_floor(part)]
    if isinstance(when.op, ast.And) and shares and floors:
        rest = [part for part in when.values if part not in floors]
        over = ast.UnaryOp(ast.Not(), rest[0] if len(rest) == 1 else ast.BoolOp(ast.And(), rest))
        clear = ast.unparse(ast.BoolOp(ast.And(), [*floors, over]))
        clear = _quoted(clear)
        yield f"it clears when the events only stop, however bad the share: add clear = {clear}"


def _of_sum(rule: Rule, when: ast.expr, events: frozenset[str]) -> Iterator[str]:
    """An empty window is unknown, so a sum of events may never be seen to fall."""
    match when:
        case ast.Compare(ast.Call(ast.Name("sum_over"), [added, span]), [ast.Gt() | ast.GtE()]):
            added_up = Expression(ast.unparse(added)).keys
            if added_up & events and not (rule.by or rule.clear or rule.on == "each"):
                none = f"count_over({ast.unparse(added)}, {ast.unparse(span)}) == 0"
                clear = _quoted(f"{none} or not {ast.unparse(when)}")
                yield f"one large event can keep it firing until the next: add clear = {clear}"


def _quoted(expression: str) -> str:
    if '"' in expression:
        return f'"""{expression}"""'
    return "'" + expression.replace("'", '"') + "'"


def _has_share(node: ast.expr) -> bool:
    for each in ast.walk(node):
        match each:
            case ast.BinOp(op=ast.Div()) if has_window(each.right):
                return True
            case ast.Call(ast.Name("avg_over" | "quantile_over")):
                return True
    return False


def _is_floor(node: ast.expr) -> bool:
    match node:
        case ast.Compare(count, [ast.Gt() | ast.GtE()], [ast.Constant()]):
            return has_window(count)
        case ast.Compare(ast.Constant(), [ast.Lt() | ast.LtE()], [count]):
            return has_window(count)
    return False


def _of_ages(rule: Rule, when: ast.expr, config: Config) -> Iterator[str]:
    """A report that comes rarely, and from outside, is not written again soon after a start."""
    for spelled, seconds in () if rule.by else _age_limits(when):
        (key,) = Expression(spelled).keys
        key = rule.for_each or key if key == IT else key
        capture = config.capture.get(key.partition(".")[0])
        is_polled = capture is not None and capture.kind != "webhook"
        if seconds < HOUR or is_polled or key == INTERACTION or key.startswith("shoal."):
            continue
        if not any(fnmatchcase(key, pattern) for pattern in config.board.persist):
            yield (
                f"a reboot forgets when {key} was written, which can hide a missed report: "
                f'add persist = ["{key}"] under [board]'
            )
        if rule.schedule and f"exists({spelled})" not in ast.unparse(when):
            yield (
                f"until {key} is first written its age counts from Shoal's first start, so a run "
                f"soon after that sees nothing missing: write `not exists({spelled}) or ...`"
            )


def _age_limits(when: ast.expr) -> Iterator[tuple[str, float]]:
    """KEY and LIMIT, of each `age(KEY) > LIMIT`."""
    for node in ast.walk(when):
        match node:
            case ast.Compare(
                ast.Call(ast.Name("age"), [key]),
                [ast.Gt() | ast.GtE()],
                [ast.Constant(str(limit) | int(limit) | float(limit))],
            ):
                with suppress(ValueError):
                    yield ast.unparse(key), parse_duration(limit)


def _of_units(when: ast.expr, config: Config) -> Iterator[str]:
    """A small bare number, as seconds, that is finer than what it is compared with can tell."""
    for node in ast.walk(when):
        match node:
            case ast.Compare(time, [_], [ast.Constant(int(n) | float(n))]) | ast.Compare(
                ast.Constant(int(n) | float(n)), [_], [time]
            ) if 0 < n <= _SMALL_NUMBER and n < _resolution(time, config):
                yield (
                    f"{ast.unparse(time)} is in seconds, and is compared with {n}: "
                    f'write the unit, as in "{n}d", "{n}h" or "{n}s"'
                )


def _resolution(time: ast.expr, config: Config) -> float:
    """About the fewest seconds that it can tell apart, or 0 if that is unknown or it is no time."""
    match time:
        case ast.Call(ast.Name("time_until"), [_, _, ast.Constant(str(window))]):
            return parse_duration(window) / 100
        case (
            ast.Call(ast.Name("age"), [read])
            | ast.BinOp(read, ast.Sub(), ast.Call(ast.Name("now")))
            | ast.BinOp(ast.Call(ast.Name("now")), ast.Sub(), read)
        ):
            while isinstance(read, ast.Subscript | ast.Attribute):
                read = read.value
            capture = config.capture.get(read.id) if isinstance(read, ast.Name) else None
            return getattr(capture, "every", None) or 0.0
    return 0.0

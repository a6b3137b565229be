"""Mistakes that leave a rule valid and for ever silent, as far as the config shows them."""

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase

from shoal.decide.expression import Expression
from shoal.decide.rule import Rule
from shoal.decide.scope import TIME_OF_DAY
from shoald.fields import nearest
from shoald.kinds import CapturedKeys

Captures = Mapping[str, CapturedKeys]

GLOB = re.compile(r"[*?\[]")
_TIMES_OF_DAY = "morning", "afternoon", "evening", "night"


def why_silent(
    rule: Rule, captures: Captures, event_names: Collection[str | None]
) -> Iterator[str]:
    """`event_names` are the parameters in which its actions take the event."""
    for expression in (Expression(text) for text in (rule.when, rule.clear, rule.by) if text):
        for key in sorted(expression.keys):
            yield from unwritten(key, captures)
        for node in ast.walk(expression.tree):
            yield from _never_matching(node, captures)
    for key in rule.triggers:
        yield from unwritten(key, captures)
    if rule.for_each:
        yield from _matches_nothing(rule.for_each, captures)
    yield from _mistaken_for_event(rule, captures, event_names)


def _mistaken_for_event(
    rule: Rule, captures: Captures, event_names: Collection[str | None]
) -> Iterator[str]:
    """Any program may write a key, so only one that is named like the event is suspect."""
    read = {key for text in (rule.when, rule.by) if text for key in Expression(text).keys}
    if not rule.triggers or not read.isdisjoint(rule.triggers):
        return
    for key in sorted(read.intersection(event_names) - captures.keys()):
        yield (
            f"{key} is read as a key, which no capture writes, and not as the write of "
            f"{' or '.join(rule.triggers)}: read that key, or give each source "
            f'@app.capture("{key}")'
        )


def _matches_nothing(pattern: str, captures: Captures) -> Iterator[str]:
    name = pattern.partition(".")[0]
    written = captures.get(name)
    if not GLOB.search(pattern):
        better = re.sub(r"[+#]", "*", pattern.replace("/", "."))
        yield (
            f'for_each = "{pattern}" is no key pattern, so it matches one key at most, and never '
            f'the items of a list: write one such as "{better if "*" in better else f"{better}.*"}"'
        )
    elif re.search(r"[\\^$|(+#]", pattern):
        yield f'for_each = "{pattern}" is a glob, in which only *, ? and [...] are special'
    elif written and written.only == (name,):
        yield f"the capture {name} writes no key that matches {pattern}"


def unwritten(key: str, captures: Captures) -> Iterator[str]:
    name, _, field = key.partition(".")
    written = captures.get(name)
    if leaf := written and next((k for k in written.leaves if key.startswith(f"{k}.")), None):
        path = "".join(f'["{part}"]' for part in key.removeprefix(f"{leaf}.").split("."))
        yield f"the capture {name} writes no key {key}: a field is {leaf}{path}"
    elif written and written.only and not any(fnmatchcase(key, each) for each in written.only):
        hint = nearest(key, [each for each in written.only if "*" not in each])
        if written.are_events:
            hint = f': a field of a line is {name}["{field}"]'
        yield f"the capture {name} writes no key {key}{hint}"
    elif written and written.topics and not any(_under(t, field) for t in written.topics):
        levels = field.split(".")
        splits = ((".".join(levels[:n]), levels[n:]) for n in range(len(levels) - 1, 0, -1))
        hint = ""
        for topic, inner in splits:
            if any(_under(each, topic) for each in written.topics):
                whole = f"{name}.{topic}"
                if not all(map(str.isidentifier, whole.split("."))):
                    whole = f'key("{whole}")'
                hint = f": a field of a JSON payload is {whole}" + "".join(
                    f'["{f}"]' for f in inner
                )
                break
        yield f"the capture {name} has no topic that gives the key {key}{hint}"


def _under(topic_filter: str, dotted: str) -> bool:
    """Whether the filter takes the topic that has these levels."""
    levels = [level for level in topic_filter.split("/") if level]
    if levels[:1] == ["$share"]:
        del levels[:2]
    parts = ({"+": r"\.[^.]+", "#": r"(\..+)?"}.get(each, re.escape(f".{each}")) for each in levels)
    return bool(re.fullmatch("".join(parts), f".{dotted}"))


def _never_matching(node: ast.AST, captures: Captures) -> Iterator[str]:
    match node:
        case ast.Subscript(ast.Name(name), ast.Constant(str(field))):
            if (groups := _groups(name, captures)) and field not in groups:
                yield f'the pattern of {name} has no group "{field}"{nearest(field, groups)}'
        case ast.Compare(ast.Constant(str(text)), [ast.In() | ast.NotIn()], [ast.Name(name)]):
            if (groups := _groups(name, captures)) and text not in groups:
                yield (
                    f"with a pattern, {name} is a table of its groups and not a line: look for "
                    f'"{text}" in one, such as {name}["{groups[-1]}"]'
                )
        case ast.Compare(ast.Name(name), [ast.Eq() | ast.NotEq() | ast.In() | ast.NotIn()], [what]):
            words = (each.value for each in ast.walk(what) if isinstance(each, ast.Constant))
            for word in words if name == TIME_OF_DAY else ():
                if word not in _TIMES_OF_DAY:
                    yield f"{name} is {', '.join(_TIMES_OF_DAY)}, and never {word!r}"


def _groups(name: str, captures: Captures) -> tuple[str, ...]:
    return captures[name].fields if name in captures else ()

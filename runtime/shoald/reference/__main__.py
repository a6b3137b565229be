"""`make docs`: rewrite the manual's reference page, from its marker to its end."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from shoald.reference import REGISTRIES, FieldDoc, Topic, functions, kind, shared_fields, tables

MARKER = "<!-- `make docs` writes the rest from docstrings. -->"
# What the page leaves to `shoal help`: the types of items, and the bounds that seldom matter.
_DETAIL = re.compile(r" of [a-z]+s\b| \((>0|≥0|nonempty|[^)]* (characters|items))\)")
_EXPLAINED_IN = {
    "board": "board.md",
    "capture": "captures.md",
    "rule": "rules.md",
    "action": "actions.md",
    "llm": "llm.md",
    "heartbeat": "governor.md",
    "governor": "governor.md",
    "executor": "workers.md",
    "worker": "workers.md",
    "canary": "workers.md",
    "swarm": "swarm.md",
    "process": "operations.md",
    "observer": "observing.md",
    "hive": "hive.md",
    "mcp": "agents.md",
    "test": "backtest.md",
}


def rewritten(page: str) -> str:
    return "\n\n".join([page[: page.index(MARKER)] + MARKER, *_blocks()]) + "\n"


def _blocks() -> Iterator[str]:
    shared = list(shared_fields())
    for table in tables():
        yield f"## {table.title}"
        page = _EXPLAINED_IN.get(table.name)
        yield table.summary + (f" See [{page}]({page})." if page else "")
        yield _field_table(table.fields)
        for name in REGISTRIES[table.name].built_in if table.name in REGISTRIES else ():
            yield from _kind(kind(table.name, name), table, shared)
        for group in shared if table.name == "capture" else ():
            yield from (f"### {group.title}", group.summary, _field_table(group.fields))
    yield "## Rule functions"
    yield "A rule's expressions can call these. See [rules.md](rules.md)."
    yield _table(("Function", "Gives"), ((each.title, each.summary) for each in functions()))


def _kind(topic: Topic, table: Topic, shared: list[Topic]) -> Iterator[str]:
    """Of the fields that it inherits, only a changed default is stated again."""
    inherited = {each.name: each for each in table.fields}
    sentences = [topic.summary]
    for group in shared:
        if group.fields[0] in topic.fields:
            inherited |= {each.name: each for each in group.fields}
            sentences.append(f"It takes the [{group.name}](#{group.name}) fields.")
    changed = [each for each in topic.fields if inherited.get(each.name, each) != each]
    if changed:
        defaults = " and ".join(f"`{each.name}` defaults to {each.default}" for each in changed)
        sentences.append(f"{defaults}.")
    if topic.keys:
        sentences.append(f"It writes {', '.join(f'`{key}`' for key in topic.keys)}.")
    yield f"### {topic.title}"
    yield " ".join(sentences)
    yield _field_table([each for each in topic.fields if each.name not in inherited])


def _field_table(fields: Sequence[FieldDoc]) -> str:
    rows = []
    for each in fields:
        default = "" if each.default in ("none", "`[]`", "`{}`") else each.default
        rows.append((f"`{each.name}`", _DETAIL.sub("", each.type), default, each.meaning))
    return _table(("Field", "Type", "Default", "Meaning"), rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (
        "".join("|" + cell.replace("|", r"\|") + " " * bool(cell) for cell in row).rstrip()
        for row in (header, *rows)
    )
    return "\n".join([first, "|---" * len(header), *rest])


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(rewritten(path.read_text("utf-8")), "utf-8")

"""`make docs`: rewrite the manual's reference page, from its marker to its end."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from shoald.reference import REGISTRIES, FieldDoc, Topic, functions, kind, shared_fields, tables

MARKER = "<!-- `make docs` writes the rest from docstrings. -->"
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
    yield "These can be called in a rule's expressions. See [rules.md](rules.md)."
    yield _table(("Function", "Gives"), ((each.title, each.summary) for each in functions()))


def _kind(topic: Topic, table: Topic, shared: list[Topic]) -> Iterator[str]:
    """Of the fields that it inherits, only a changed default is stated again."""
    inherited = {each.name: each for each in table.fields}
    sentences = [topic.summary]
    for group in shared:
        if group.fields[0] in topic.fields:
            inherited |= {each.name: each for each in group.fields}
            sentences.append(f"It also takes the [{group.name}](#{group.name}) fields.")
    changed = [each for each in topic.fields if inherited.get(each.name, each) != each]
    if changed:
        defaults = " and ".join(f"`{each.name}` is {each.default}" for each in changed)
        sentences.append(f"By default, {defaults}.")
    yield f"### {topic.title}"
    yield " ".join(sentences)
    yield _field_table([each for each in topic.fields if each.name not in inherited])
    if topic.keys:
        yield _table(("Key", "Holds"), ((f"`{key}`", text) for key, text in topic.keys.items()))


def _field_table(fields: Sequence[FieldDoc]) -> str:
    rows = ((f"`{each.name}`", each.type, each.default, each.meaning) for each in fields)
    return _table(("Field", "Type", "Default", "Meaning"), rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (
        " ".join("|" + cell.replace("|", r"\|") for cell in row) for row in (header, *rows)
    )
    return "\n".join([first, "|---" * len(header), *rest])


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(rewritten(path.read_text("utf-8")), "utf-8")

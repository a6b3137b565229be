"""`shoal help`."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from shoald.reference import FieldDoc, Topic

_WIDTH = 80
_MOST_FINE_PRINT = 6000  # characters, of all of a topic's fields; past it, each is shown on request


@click.command("help")
@click.argument("topic", required=False)
@click.pass_context
def help_(context: click.Context, topic: str | None) -> None:
    """Explain a config's table, kind or field, a rule function, or how Shoal behaves.

    TOPIC is, for instance, rule, capture.tail, rule.cooldown, avg_over or restarts. With none, the
    topics are listed.
    """
    from shoald.fields import nearest

    if topic is None:
        click.echo("\n".join(_index()))
        return
    name = topic.strip("[]()")
    pages = list(_pages(name))
    root = context.find_root()
    assert isinstance(root.command, click.Group)
    if name in root.command.list_commands(root) and (found := root.command.get_command(root, name)):
        usage = found.get_help(click.Context(found, root, name))
        pages.append(f"For the command, see `shoal {name} --help`." if pages else usage)
    if not pages:
        names = [each for group in _names().values() for each in group]
        hint = nearest(name, [*names, *(each.rpartition(".")[2] for each in names)])
        raise click.UsageError(f'no topic is called "{topic}"{hint or "; `shoal help` lists them"}')
    click.echo("\n\n\n".join(pages))


def _names() -> dict[str, list[str]]:
    from shoald.reference import REGISTRIES, functions, guides, shared_fields, tables

    kinds = {
        f"Kinds of {table}": [f"{table}.{name}" for name in registry.names()]
        for table, registry in REGISTRIES.items()
    }
    return {
        "Tables of a config": [each.name for each in tables()],
        **kinds,
        "Fields that several kinds share": [each.name for each in shared_fields()],
        "Rule functions": [each.name for each in functions()],
        "How it behaves": [each.name for each in guides()],
    }


def _index() -> Iterator[str]:
    yield "Give `shoal help` one of these topics, or TOPIC.FIELD, or a command."
    for title, names in _names().items():
        yield f"\n{title}:\n{_reflowed(', '.join(names), 2)}"


def _pages(name: str) -> Iterator[str]:
    """Each topic or field of that name. A kind may go without its table, so there may be two."""
    from shoald.reference import REGISTRIES, functions, guides, kind, shared_fields, tables

    found = [(each, name) for each in (*tables(), *shared_fields(), *functions(), *guides())]
    for table, registry in REGISTRIES.items():
        short = name.removeprefix(f"{table}.")
        if (first := short.partition(".")[0]) in registry:
            found.append((kind(table, first), f"{table}.{short}"))
    for topic, wanted in found:
        if topic.name == wanted:
            yield "\n\n".join(_whole(topic))
        yield from (_field(each) for each in topic.fields if f"{topic.name}.{each.name}" == wanted)


def _whole(topic: Topic) -> Iterator[str]:
    yield _reflowed(f"{topic.title.replace('`', '')}: {topic.summary}".removesuffix(": "))
    if topic.fields:
        yield "Fields:\n" + "\n".join(map(_field, _abridged(topic)))
    if topic.keys:
        keys = (f"  {key}\n{_reflowed(text, 6)}" for key, text in topic.keys.items())
        yield "Keys:\n" + "\n".join(keys)
    if topic.fine_print:
        yield _reflowed(topic.fine_print)


def _abridged(topic: Topic) -> Iterator[FieldDoc]:
    is_long = sum(len(each.fine_print) for each in topic.fields) > _MOST_FINE_PRINT
    for each in topic.fields:
        pointer = f"More: `shoal help {topic.name}.{each.name}`"
        yield replace(each, fine_print=pointer) if is_long and each.fine_print else each


def _field(field: FieldDoc) -> str:
    default = "required" if field.default == "required" else f"default: {field.default}"
    head = _reflowed(f"{field.name}: {field.type}; {default}".replace("`", ""), 2, hanging=2)
    texts = (_reflowed(text, 6) for text in (field.meaning, field.fine_print) if text)
    return "\n".join([head, *texts])


def _reflowed(text: str, indent: int = 0, hanging: int = 0) -> str:
    """Paragraphs and lists, fitted to a terminal. An indented paragraph, such as code, stays."""
    margin, paragraphs = " " * indent, []
    for paragraph in text.split("\n\n"):
        if paragraph.startswith(" "):
            paragraphs.append(textwrap.indent(paragraph, margin))
            continue
        items = (
            textwrap.fill(
                " ".join(item.split()),
                _WIDTH,
                initial_indent=margin,
                subsequent_indent=margin + " " * (2 if item.startswith("- ") else hanging),
                break_long_words=False,
                break_on_hyphens=False,
            )
            for item in re.split(r"\n(?=- )", paragraph)
        )
        paragraphs.append("\n".join(items))
    return "\n\n".join(paragraphs)

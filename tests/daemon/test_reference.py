"""The reference comes from the code: docs/configuration.md, and `shoal help`."""

import re
from pathlib import Path
from typing import Annotated

import pytest
from click.testing import CliRunner
from msgspec import Meta

from shoal.units import Size
from shoald import reference
from shoald.cli import cli
from shoald.fields import ConfigTable, Period
from shoald.reference.__main__ import rewritten
from shoald.reference._fields import fields_of

PAGE = Path(__file__).parents[2] / "docs/configuration.md"


@pytest.fixture(scope="module")
def topics():
    kinds = [
        reference.kind(table, name)
        for table, registry in reference.REGISTRIES.items()
        for name in registry.built_in
    ]
    others = *reference.shared_fields(), *reference.functions(), *reference.guides()
    return [*reference.tables(), *kinds, *others]


def helped(*words):
    result = CliRunner().invoke(cli, ["help", *words])
    return result.exit_code, " ".join(result.output.split())


def test_the_page_is_up_to_date():
    page = PAGE.read_text("utf-8")
    assert page == rewritten(page), "run `make docs`"


def test_everything_is_described(topics):
    bare = [topic.name for topic in topics if not topic.summary]
    bare += [f"{t.name}.{field.name}" for t in topics for field in t.fields if not field.meaning]
    bare += [f"keys of {t.name}" for t in topics if t.name.startswith("capture.") and not t.keys]
    assert bare == []


def test_a_field_has_its_type_bounds_default_and_docstring():
    class Base(ConfigTable, frozen=True, kw_only=True):
        tries: Annotated[int, Meta(ge=1, le=2000)] = 3
        """How often
        to try.

        The fine print.
        """

    class Derived(Base, frozen=True, kw_only=True):
        tries: Annotated[int, Meta(ge=1, le=2000)] = 5
        every: Period = 90.0
        room: Size | None = None
        """The most. Default: all there is."""
        paths: tuple[Path, ...]

    assert [(f.name, f.type, f.default, f.meaning, f.fine_print) for f in fields_of(Derived)] == [
        ("every", "duration (>0)", '`"1m30s"`', "", ""),
        ("room", "size", "all there is", "The most.", ""),
        ("paths", "list of paths", "required", "", ""),
        ("tries", "integer (1–2,000)", "`5`", "How often to try.", "The fine print."),
    ]


def test_help_lists_every_topic_and_prints_all_of_it(topics):
    listed = helped()[1].replace(",", "").split()
    for topic in topics:
        assert topic.name in listed
        status, text = helped(topic.name)
        for name in re.findall(r"More: `shoal help (\S+)`", text):
            text += helped(name)[1]
        parts = [topic.summary, topic.fine_print, *topic.keys.values()]
        parts += [part for field in topic.fields for part in (field.meaning, field.fine_print)]
        assert (status, [p for p in parts if " ".join(p.split()) not in text]) == (0, [])


@pytest.mark.parametrize(
    ("topic", "shown"),
    [
        ("tail", ["tail capture:", "multiline: string", "history: integer"]),
        ("mqtt", ["mqtt capture:", "mqtt action:"]),
        ("[[rule]]", ["escalate.after: duration", "More: `shoal help rule.by`"]),
        ("restarts", ["decide.db"]),
        ("now()", ["Unix"]),
        ("swarm", ["cohesion: number; default: 0.7", "shoal swarm --help"]),
        ("doctor", ["Usage:"]),
    ],
)
def test_help_takes_a_topic_as_a_user_may_spell_it(topic, shown):
    status, text = helped(topic)
    assert (status, [each for each in shown if each not in text]) == (0, [])


def test_help_prints_one_field():
    expected = 'level: "error", "info", "warning"; default: "info" The level of the log line.'
    assert helped("log.level") == helped("action.log.level") == (0, expected)


def test_help_suggests_the_nearest_topic():
    status, text = helped("capture.tial")
    assert status == 2
    assert 'did you mean "capture.tail"?' in text

import numpy as np
import pytest

from shoal.decide.expression import Expression, ExpressionError
from shoal.decide.scope import UNKNOWN, Scope
from shoal.decide.template import Template
from shoald.fields import ConfigError
from tests.decide.driver import config_of, rule

VALUES = {
    "host.cpu": 91.5,
    "line": "disk FATAL {host.cpu} %s",
    "odd name": 3,
    "event": {"level": "error", "ms": [5, 7], "nan": float("nan")},
    "seen": [{"label": "cat", "p": 0.9}, {"label": "dog"}],
    "scan": np.array([1.0, 4.0]),
    "nothing": None,
}


def evaluate(text):
    return Expression(text).bind(Scope(VALUES))()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("host.cpu > 90", True),
        ("90 < host.cpu <= 91", False),
        ('key("odd name") ** 2 // 2 % 3 - -1', 2),
        ('"FATAL" in line and "x" not in line', True),
        ('event["ms"][-1] + len(event["ms"][:1])', 8),
        ('event["level"] in ("error", "fatal")', True),
        ('matches(line, "(?i)^DISK\\s")', True),
        ('any(it["label"] == "dog" for it in seen)', True),
        ('len([s for s in seen if s["label"] != "cat"])', 1),
        ("max(scan) + min(3, abs(-2))", 6),
        ("any(scan > 3)", True),
        ("nothing is None and exists(nothing)", True),
        ('matches(nothing, "x")', False),
        ("1 if host.cpu > 95 else 0.5", 0.5),
        ("(host.cpu > 1) == true", True),
        ("host.cpu > 90\n  and host.cpu < 95  # a comment", True),
        ("gone > 1", UNKNOWN),
        ("not gone", UNKNOWN),
        ("gone > 1 or host.cpu > 90", True),
        ("gone > 1 or host.cpu > 99", UNKNOWN),
        ("gone > 1 and host.cpu > 99", False),
        ("gone > 1 and host.cpu > 90", UNKNOWN),
        ("any([gone > 1, host.cpu > 90])", True),
        ('all(s["p"] > 0.5 for s in seen)', UNKNOWN),
        ("max(gone, 1)", UNKNOWN),
        ("max([])", UNKNOWN),
        ('event["user"] == "root"', UNKNOWN),
        ('event["nan"] < 1', UNKNOWN),
        ('exists(gone) or exists(event["user"])', False),
    ],
)
def test_expressions_are_pythons_with_three_truth_values(text, expected):
    assert evaluate(text) == expected


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "empty"),
        ("cpu >", "not an expression"),
        ("cpu = 3", "not an expression"),
        ("open('x')", "no such function"),
        ("avg_ovr(cpu, '5m')", "did you mean avg_over"),
        ("line.lower()", "no methods"),
        ("'a'.__class__", "inside a value"),
        ("it.level", 'it["level"]'),
        ("lambda: 1", "cannot use"),
        ("f'{cpu}'", "cannot use"),
        ("(x := 1)", "cannot use"),
        ("1 << 99", "cannot use"),
        ("avg_over(cpu)", "write it like"),
        ("avg_over(3, '5m')", "write it like"),
        ("avg_over(cpu, '5 parsecs')", "not a duration"),
        ("avg_over(cpu, span)", "write a duration"),
        ("quantile_over(cpu, '5m', 95)", "0.95"),
        ("any(novel(x) for x in lines)", "loop's variable"),
        ("idle_minutes > '5m'", "a number"),
        ("cpu is 3", "=="),
        ("matches(line, pattern)", "write it like"),
        ("matches(line, '(')", "not a regular expression"),
        ("matches(line, '\\bdisk')", "backspace"),
        ("k" * 121, "not a key"),
        ("-" * 5000 + "1", "nests"),
        ("+".join("1" * 100), "nests"),
        ("1" * 10_001, "characters"),
    ],
    ids=lambda text: text[:20],
)
def test_what_is_not_allowed_is_refused_with_a_remedy(text, why):
    with pytest.raises(ExpressionError) as caught:
        Expression(text)
    assert why in str(caught.value)


@pytest.mark.parametrize("text", ["line * 10000000000", "line % 1", "9 ** 9 ** 9 ** 9"])
def test_a_value_cannot_take_memory_or_act_as_a_format(text):
    with pytest.raises((TypeError, OverflowError)):
        evaluate(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CPU at {host.cpu:.0f}%", "CPU at 92%"),
        ("{line}", VALUES["line"]),
        ("{{literal}} {{{key('odd name'):03d}}}", "{literal} {003}"),
        ('{line[:4]}|{"a:}" + event["level"]:>9}', "disk| a:}error"),
        ("{gone:.1f}", "unknown"),
        ("{line[:4]:.1f} {1 / 0}", "disk unknown"),
    ],
)
def test_templates_fill_once_and_never_fail(text, expected):
    assert Template(text).render(VALUES) == expected


@pytest.mark.parametrize("text", ["{", "a}", "{}", "{x:{y}}", "{x:>999999999}", "{x!r}"])
def test_a_bad_template_is_refused(text):
    with pytest.raises(ExpressionError):
        Template(text)


def test_a_bare_field_keeps_its_type():
    assert [Template(t).value(VALUES) for t in ("{host.cpu}", "{host.cpu}%", "{gone}")] == [
        91.5,
        "91.5%",
        None,
    ]


@pytest.mark.parametrize(
    ("text", "place", "why"),
    [
        (rule("x >"), "rule[0].when", "not an expression"),
        (rule("x", action="nte"), "rule[0].action", '"note"'),
        (rule("x") + rule("y"), "rule[1].name", "another rule"),
        (rule("it > 1"), "rule[0].when", "for_each"),
        (rule("x", for_="soon"), "rule[0].for", "3 of 5"),
        (rule("x", for_="6 of 5"), "rule[0].for", "N <= M"),
        (rule("x", on="each", resolved="note"), "rule[0].resolved", "never clears"),
        (rule("True", on="each"), "rule[0].when", "no key"),
        (rule("x", unless=["q"]), "rule[0].unless", "no rule"),
        (rule("x", unless=["q"]) + rule("x", "q", unless=["r"]), "rule[0].unless", "circle"),
        (rule("x", value=2), "rule[0].value", "1"),
        (rule("x", message="{x"), "rule[0].message", "never closed"),
        ('[governor]\nquiet_hours = "late"\n', "governor", "23:00-07:00"),
        ('[llm]\nurl = "localhost:80"\nmodel = "m"\n', "llm.url", "not a URL"),
        ('[[test]]\nexpect = [{rule = "q"}]\n', "test[0].expect[0].rule", "no rule"),
    ],
)
def test_a_mistake_in_a_config_is_named_with_its_place(text, place, why):
    with pytest.raises(ConfigError) as caught:
        config_of(text)
    assert caught.value.place == place
    assert why in caught.value.why

"""The table of rule functions: a row is all that a function needs."""

import pytest

from shoal.decide._function_state import Window
from shoal.decide.expression import Expression, ExpressionError
from shoal.decide.functions import FUNCTIONS, Arg, Function
from tests.decide.driver import Driver, rule


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_has_a_valid_example(name):
    Expression(FUNCTIONS[name].example)


def test_a_new_pure_function_is_one_row(monkeypatch):
    row = Function("clamp(x, 0, 1)", (Arg.VALUE,) * 3, lambda x, low, high: min(high, max(low, x)))
    monkeypatch.setitem(FUNCTIONS, "clamp", row)
    run = Driver(rule("clamp(x, 0, top) == 5")).set(0, x=9).set(1, top=5)
    assert (run.acts, run.errors) == ([1], [])
    with pytest.raises(ExpressionError, match=r"write it like clamp\(x, 0, 1\)"):
        Expression("clamp(x)")
    with pytest.raises(ExpressionError, match="did you mean clamp"):
        Expression("clmp(x)")


def test_a_new_windowed_function_is_one_row(monkeypatch):
    class Oldest(Window):
        def value(self):
            return self._series.oldest()[1] if self.count() else 0

    row = Function('oldest(x, "5m")', (Arg.SERIES, Arg.WINDOW), Oldest.value, Oldest)
    monkeypatch.setitem(FUNCTIONS, "oldest", row)
    assert Expression(row.example).sampled == {"x"}
    run = Driver(rule('oldest(x, "10s") == 2')).set(0, x=1).set(4, x=2).set(5, x=3)
    run.restart()
    assert run.until(60).acts == [10]
    assert run.records()[0]["inputs"] == {"x": 3, "oldest(x, '10s')": 2}

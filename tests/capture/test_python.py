import sys
import uuid

import pytest

from shoal import Blackboard
from tests.support import eventually


@pytest.fixture
def generator(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def generator(source, more="", **options):
        module = f"source_{uuid.uuid4().hex}"
        (tmp_path / f"{module}.py").write_text(source)
        return run(f'kind = "python"\ncall = "{module}:read"\n{more}', **options)

    return generator


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_each_value_is_an_event_and_a_bad_one_is_reported(generator, caplog, keyword):
    generator(f"{keyword} read():\n yield 1\n yield object()\n yield (2, 3)").expect([1, (2, 3)])
    assert ":read, value 2: " in caplog.text


def test_it_waits_for_the_rules(generator):
    running = generator("def read(): yield from range(100)", "history = 4", read_by_rule="x")
    seen = []
    eventually(lambda: seen.extend(running.consume()) or 99 in seen)
    assert seen == list(range(100))


def test_large_values_get_a_short_history(generator, board):
    running = generator("def read():\n for n in range(6): yield [n, bytes(9 << 20)]")
    eventually(lambda: board.get("x", [0])[0] == 5)
    assert len(running.values()) <= 3


def test_stopping_lets_the_generator_clean_up(generator, tmp_path):
    source = f"""def read():
    try:
        while True: yield 1
    finally:
        open({str(tmp_path / "closed")!r}, "w").close()"""
    running = generator(source)
    eventually(running.values)
    running.stop()
    assert (tmp_path / "closed").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def read():\n yield 1 / 0", "division by zero"),
        ("def read(): return 5", "must yield its values"),
        ("read = 5", "not a function"),
        ("import not_there", "No module named 'not_there'"),
    ],
)
def test_a_broken_generator_fails_with_its_cause(generator, source, message):
    assert message in str(generator(source).failure())


TICKETS = """
from dataclasses import dataclass
from pathlib import Path

@dataclass
class Ticket:
    id: int

def read():
    for n in map(int, Path(__file__).with_name("ids").read_text().split()):
        yield Ticket(n) if n % 2 else {"id": n}
"""


def ids(running):
    return [each["id"] if isinstance(each, dict) else each.id for each in running.values()]


@pytest.mark.parametrize("is_reboot", [False, True])
def test_an_event_with_a_known_id_is_left_out(generator, board, tmp_path, is_reboot):
    def restart_with(*sent):
        running.stop()
        if is_reboot:
            for key in board.keys("shoal.capture.*"):
                board.delete(key)
        (tmp_path / "ids").write_text(" ".join(map(str, sent)))
        running.start()
        eventually(lambda: ids(running)[-1] == sent[-1])

    (tmp_path / "ids").write_text("0 1 1 0 2")
    running = generator(TICKETS, 'unique = "id"')
    eventually(lambda: ids(running) == [0, 1, 2])
    restart_with(*range(150))
    restart_with(*range(151))
    assert ids(running) == list(range(151))


def test_the_last_ten_thousand_ids_are_remembered_and_not_many_more(generator, board):
    source = "def read(): yield from ({'id': n} for n in [*range(10_300), 300, 0])"
    running = generator(source, 'unique = "id"')
    eventually(lambda: len(running.values()) > 1 and board.get("x") == {"id": 0})
    assert ids(running)[-2:] == [10_299, 0]


def test_an_event_with_no_id_is_known_by_its_value_and_raises_an_alert(generator):
    events = [{"ID": 1}, {"id": "", "n": 1}, {"id": "", "n": 2}, {"id": None}]
    running = generator(f"def read(): yield from {events} * 2 + [{{'id': 0}}]", 'unique = "id"')
    running.expect([*events, {"id": 0}])
    assert 'a dict has no "id"' in running.alerts()[0]


class TestOnASmallBoard:
    @pytest.fixture
    def board(self, board_name):
        with Blackboard(board_name, size=4 << 20) as board:
            yield board

    def test_an_event_that_could_never_fit_is_not_waited_for(self, generator):
        events = "{'id': 1, 'frame': numpy.zeros(5 << 20, 'u1')}, {'id': 2}"
        running = generator(f"import numpy\ndef read(): yield from [{events}]", 'unique = "id"')
        running.expect([{"id": 2}])


def test_several_functions_share_a_key_and_its_ids(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "three_sources.py").write_text("""
def files(): yield from ({"id": n} for n in range(40))
async def socket():
    for n in range(20, 60): yield {"id": n}
def poll(): return {"id": 60}
""")
    calls = [f"three_sources:{name}" for name in ("files", "socket", "poll")]
    fields = f'kind = "python"\ncall = {calls}\nunique = "id"\nevery = "10ms"\nhistory = 16'
    running, seen = run(fields, read_by_rule="x"), []
    eventually(lambda: seen.extend(each["id"] for each in running.consume()) or len(set(seen)) > 60)
    assert sorted(seen) == list(range(61))

"""`app.simulate()`, and an app's own rule functions."""

import json
import socket
import sys
import threading
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime

import pytest

from shoal import Permanent, ShoalError, time_limit
from shoald import App, ConfigError
from tests.support import eventually


@pytest.fixture
def app():
    app = App("garden", timezone="Europe/Berlin")
    app.action("note", kind="log")
    return app


def fired(sim):
    return [each["rule"] for each in sim.decisions if each["outcome"] == "act"]


@pytest.mark.parametrize("factor", [2, 3])
def test_tasks_run_on_the_simulations_keys_and_leave_no_thread(app, factor):
    @app.task
    def scale(n: int) -> int:
        return n * app.board["factor"]

    @app.action(result="scaled")
    def ask(decision):
        return scale.submit(10).result(20)

    app.rule("go", trigger="go", action=ask)
    threads = threading.active_count()
    for more in 0, 1:
        with app.simulate(actions=True) as sim:
            assert "factor" not in app.board
            sim.set("factor", factor + more)
            assert scale(1) == scale.submit(1).result(20) == factor + more
            sim.set("go", True)
            assert sim.get("scaled.output") == 10 * (factor + more)
    eventually(lambda: threading.active_count() <= threads)


def test_a_set_or_a_delete_undoes_what_a_task_wrote(app):
    @app.task(batch=4, wait=15, lease=60)
    def slow(items: list[int]) -> list[int]: ...

    @app.task
    def write() -> None:
        app.board.set("n", 5)
        app.board.set("m", 5)

    with app.simulate() as sim:
        sim.set("n", 0)
        write.submit().result(20)
        sim.set("n", 0)
        sim.delete("m")
        assert (app.board.get("n"), app.board.get("m")) == (0, None)


def test_rules_see_each_write_to_the_apps_board(app):
    app.rule("share", on="each", when="a + b > 0", action="note", message="{a} {b}")
    app.rule("gone", when="not exists(lease)", action="note")
    with app.simulate() as sim:
        app.board.set("b", 0)
        for value in 1, 2:
            app.board.set("a", value)
        with app.board.transaction() as tx:
            tx.set("a", 3)
            tx.set("b", 4)
        assert [d["message"] for d in sim.decisions[1:]] == ["1 0", "2 0", "3 4"]
        app.board.set("lease", True, ttl=60)
        sim.advance("59s")
        assert fired(sim).count("gone") == 1 and app.board.ttl("lease") is None
        sim.advance("2s")
        assert fired(sim).count("gone") == 2 and "lease" not in app.board
        app.board.delete("b")
        assert sim.get("b") is None
        app.board.set("b", 5)
    assert sim.decisions[-1]["message"] == "3 5"


def test_a_test_may_write_shoals_own_keys(app):
    app.rule("cut off", when='not key("shoal.capture.m.connected")', action="note")
    with app.simulate() as sim:
        sim.set("shoal.capture.m.connected", False)
        assert (sim.get("shoal.capture.m.connected"), fired(sim)) == (False, ["cut off"])


def test_rules_miss_no_write_of_a_thread_while_the_test_looks(app):
    app.rule("seen", trigger="n", action="note", message="{n}")
    with app.simulate() as sim:
        writer = threading.Thread(
            target=lambda: [app.board.set("n", n, ttl=99) for n in range(500)]
        )
        writer.start()
        while writer.is_alive():
            sim.advance(0)
        assert [each["message"] for each in sim.decisions] == [str(n) for n in range(500)]


def test_large_values_that_a_rule_reads_do_not_fill_the_simulations_board(app):
    app.rule("frame", on="each", when="len(frame) > 0", action="note")
    with app.simulate() as sim:
        for number in range(60):
            sim.set("frame", bytes([number]) * (6 << 20))
        assert app.board.stats(keys=False)["memory"]["used"] < 40 << 20


def test_an_action_that_raises_has_failed_as_it_would_in_a_daemon(app):
    reasons = []

    def human(decision):
        reasons.append(decision["reason"])

    @app.action(on_failure=human, result="booked")
    def book(decision):
        raise LookupError("no roofer")

    app.rule("book", trigger="job", action=book)
    with app.simulate(actions=True) as sim:
        with pytest.raises(LookupError):
            sim.set("job", 1)
        assert reasons == ["book failed: LookupError: no roofer"]
        assert sim.get("booked.ok") is False


def test_the_model_is_asked_though_the_evidence_fails():
    app, asked = App("t", llm={"url": "http://127.0.0.1:1/v1", "model": "m"}), []

    def lookup(decision):
        raise KeyError("no bike")

    app.rule("t", trigger="k", ask="?", evidence=[lookup], action=app.action("note", kind="log"))
    with app.simulate(actions=True, model=lambda question: asked.append(question) or {}) as sim:
        with pytest.raises(KeyError):
            sim.set("k", 1)
        sim.advance("5m")
        assert fired(sim) == ["t"]
    assert len(asked) == 1 and "no bike" in json.dumps(asked)


def test_an_event_that_does_not_fit_reaches_a_handler_that_also_takes_a_dict(app):
    handed = []

    @dataclass
    class Report:
        id: str

    def human(report: Report | dict):
        handed.append(report)

    @app.action(on_failure=human)
    def book(report: Report): ...

    app.rule("book", trigger="report", action=book)
    with app.simulate(actions=True) as sim, pytest.raises(Permanent, match="not str"):
        sim.set("report", {"id": 7})
    assert handed == [{"id": 7}]


def test_an_initializer_that_fails_fails_the_simulation(app):
    def load():
        raise OSError("no weights")

    @app.task(initializer=load)
    def infer(): ...

    with pytest.raises(OSError, match="no weights"), app.simulate():
        pass


def test_a_capture_with_unique_leaves_out_a_repeat(app):
    @app.capture(unique="id")
    def build():
        yield from ()

    app.rule("each", trigger="build", message='{build["id"]}', action="note")
    sim = app.simulate()
    for id in "a", "b", "a":
        sim.set("build", {"id": id})
    assert [each["message"] for each in sim.decisions] == ["a", "b"]


def test_time_passes_only_when_it_is_told_to(app):
    app.rule("dry", when='avg_over(soil, "5m") < 20', for_="2m", action="note")
    with app.simulate("2025-06-01 06:00") as sim:
        sim.set("soil", 10)
        sim.advance("119s")
        assert sim.decisions == []
        sim.advance(1)
        assert fired(sim) == ["dry"]
        assert sim.now == datetime.fromisoformat("2025-06-01 06:02+02:00")
        assert datetime.fromisoformat(sim.decisions[0]["time"]) == sim.now


def test_keys_are_deleted_expire_and_are_written_by_actions(app):
    flag = app.action("flag", kind="set", key="flag", value="{message}", ttl="1m")
    app.rule("gone", when="not exists(door)", for_="1s", action=flag, message="shut")
    with app.simulate() as sim:
        sim.set("door", 1, ttl="10s")
        sim.advance("10s")
        assert (fired(sim), sim.get("door")) == ([], None)
        sim.advance("1s")
        assert sim.get("flag") == "shut"
        sim.set("door", 1)
        sim.advance("1h")
        assert sim.get("flag") is None
        sim.delete("door")
        sim.advance("1s")
    assert fired(sim) == ["gone", "gone"]


def test_it_takes_only_what_a_board_would_and_keeps_a_copy(app):
    app.rule("long", when="len(items) > 1 and go", action="note")
    with app.simulate() as sim:
        sim.set("items", items := [1])
        items.append(2)
        sim.set("go", True)
        with pytest.raises(TypeError):
            sim.set("items", object())
        with pytest.raises(ValueError):
            sim.advance(-1)
    assert sim.decisions == []


def test_no_action_runs_unless_it_is_asked_for(app, tmp_path):
    handed = []

    @app.action(limit="2/1h")
    async def water(decision):
        handed.append(decision["message"])

    app.action("file", kind="append", path=tmp_path / "notes.jsonl")
    app.rule("dry", on="each", when="soil < 20", action=water, message="at {soil}")
    app.rule("noted", when="soil < 20", action="file")
    for actions, watered, noted in (False, 0, False), ([water], 2, False), (["file"], 2, True):
        with app.simulate(actions=actions) as sim:
            for soil in 1, 2, 3:
                sim.set("soil", soil)
        assert handed == ["at 1", "at 2"][:watered]
        assert (tmp_path / "notes.jsonl").exists() == noted
    assert json.loads((tmp_path / "notes.jsonl").read_text())["rule"] == "noted"
    with pytest.raises(ShoalError, match='did you mean "water"'):
        app.simulate(actions=["watr"])


def test_a_real_action_uses_the_simulations_keys_and_never_the_real_board(app, board, monkeypatch):
    monkeypatch.setenv("SHOAL_BOARD", board.name)
    real = app.board

    @app.action(result="paid")
    async def pay(decision):
        app.board.set("balance", app.board.get("balance") - app.board.get("order"))
        app.board.set("busy", True, ttl=60)
        app.board.delete("order")
        return "receipt 7"

    app.rule("pay", when="order > 0", action=pay)
    app.rule("low", when="balance < 8", action="note", message="{paid.output}")
    with app.simulate(actions=[pay]) as sim:
        sim.set("balance", 10)
        sim.set("order", 3)
        assert [sim.get(key) for key in ("balance", "order", "busy")] == [7, None, True]
        assert sim.decisions[-1]["message"] == "receipt 7"
        sim.advance("2m")
        assert sim.get("busy") is None
    assert app.board is real and board.keys() == []


def test_a_rule_may_name_a_list_of_functions_and_names(app):
    handed = []

    def water(decision):
        handed.append(decision["rule"])

    app.rule("dry", when="soil < 20", action=["note", water])
    with app.simulate(actions=[water]) as sim:
        sim.set("soil", 1)
    assert handed == ["dry"]


@pytest.mark.parametrize("is_acknowledged", [False, True])
def test_a_function_may_stand_for_an_action_inside_a_table(app, is_acknowledged):
    def boss(decision):
        raise KeyError("woken")

    app.rule("dry", when="soil < 20", action="note", escalate={"after": "15m", "action": boss})
    with app.simulate(actions=True) as sim:
        sim.set("soil", 1)
        if is_acknowledged:
            sim.ack("dry")
        with nullcontext() if is_acknowledged else pytest.raises(KeyError, match="woken"):
            sim.advance("1h")
    assert sim.decisions[-1]["outcome"] == ("acknowledged" if is_acknowledged else "act")


def test_a_function_is_not_called_with_an_unknown_and_may_return_one(app):
    calls = []

    @app.function
    def gap(a, b, scale=1):
        calls.append((a, b))
        return None if a < 0 else (a - b) * scale

    app.rule("known", when="exists(gap(a, b))", action="note", message="{gap(a, b, 10)}")
    with app.simulate() as sim:
        sim.set("a", -1)
        assert calls == []
        sim.set("b", 1)
        assert sim.decisions == []
        sim.set("a", 3)
    (decision,) = sim.decisions
    assert (decision["message"], decision["inputs"]["gap(a, b)"]) == ("20", 2)


def test_a_function_works_in_a_window_and_for_each_key(app):
    @app.function
    def is_odd(n: int) -> bool:
        return n % 2 == 1

    app.rule("odd", for_each="bed.*", when='count_over(is_odd(it), "1m") >= 2', action="note")
    with app.simulate() as sim:
        for n in 1, 2, 4:
            sim.set("bed.a", n)
        assert sim.decisions == []
        sim.set("bed.a", 5)
    assert fired(sim) == ["odd"]


def spin(x):
    while True:
        pass


def hang(x):
    threading.Event().wait()


def poll(x):
    while True:
        with suppress(Exception):
            time.sleep(0.002)


def receive(x):
    near, far = socket.socketpair()
    with near, far:
        near.recv(1)


@pytest.mark.timeout(60, method="thread")  # which leaves the alarm signal free
@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: x / 0, "division by zero"),
        (sys.exit, "sys.exit"),
        *((slow, "it took over 30 ms") for slow in (spin, hang, poll, receive)),
    ],
)
def test_a_function_that_fails_harms_only_its_rule(app, function, error, monkeypatch):
    monkeypatch.setattr(time_limit, "LIMIT_SECONDS", 0.03)
    app.function("f")(function)
    app.rule("bad", when="f(x) > 0", action="note")
    app.rule("good", when="x > 0", action="note")
    with app.simulate() as sim:
        sim.set("x", 1)
    assert fired(sim) == ["good"]
    assert sim.errors[0].startswith("bad: ") and error in sim.errors[0]


def test_a_function_belongs_to_its_app_alone(app):
    other, third = App("other"), App("third")
    for each, factor in (app, 1), (other, -1), (third, None):
        each.rule("r", when="scaled(x) > 0", action=each.action("a", kind="log"))
        if factor:
            each.function("scaled")(lambda x, factor=factor: x * factor)
    with app.simulate() as ours, other.simulate() as theirs:
        ours.set("x", 1)
        theirs.set("x", 1)
        with pytest.raises(ConfigError, match="no such function"):
            third.check()
    assert (fired(ours), fired(theirs)) == (["r"], [])
    app.rule("wrong", when="scaled()", action="a")
    with pytest.raises(ConfigError, match=r"write it like scaled\(x, factor\)"):
        app.check()

"""`by`: an instance for each value."""

import json
import random
from datetime import UTC

import pytest

from shoal.decide import _by
from shoal.decide.engine import Engine
from shoal.decide.explain import explain
from shoal.decide.saved_state import SavedState
from shoal.decide.unrouted import unrouted_entry
from shoald import rule_client
from shoald.fields import ConfigError
from tests.decide.driver import DAY, HOUR, LLM, Driver, config_of, rule
from tests.decide.live import records, tasks
from tests.decide.test_rule_loop import started


def by_ip(when, name="r", **fields):
    return rule(when, name, **{"by": 'log["ip"]', "message": "{it}"} | fields)


BAN = by_ip('count_over(log, "10m") >= 3', resolved="note")


def feed(run, *lines):
    for at, ip, *more in lines:
        run.set(at, log={"ip": ip, "n": more[0] if more else 0})
    return run


def held(run):
    return sorted(run.engine.rules["r"].instances)


def test_the_sum_of_a_value_that_goes_quiet_falls_to_zero():
    text = by_ip('sum_over(log["n"], "1h") > 200', resolved="note")
    run = feed(Driver(text), (0, "a", 250), (DAY, "a", 250))
    assert run.story == [(0, "act"), (HOUR, "resolved"), (DAY, "act")]


def test_each_value_has_windows_of_its_own_and_is_dropped_when_idle():
    run = feed(Driver(BAN), *enumerate("abcaba"))
    assert (run.messages, held(run)) == (["a"], ["a", "b", "c"])
    assert run.records()[0]["topic"] == "r:a"
    run.until(602)
    assert (run.story, held(run)) == ([(5, "act"), (600, "resolved")], ["a", "b"])
    assert held(run.until(HOUR)) == []
    assert not [name for name in run.stored if "pages" in name]


@pytest.mark.parametrize(
    ("when", "fields"),
    [
        ("count_over(X['n'] > 2, '20s') >= 2", {"resolved": "note"}),
        ("X['n'] > limit", {"for_": "8s", "resolved": "note", "repeat": "30s"}),
        ("X['n'] > prev(X['n']) and avg_over(limit, '30s') > 1", {"cooldown": "15s"}),
        ("age(X) > 12", {"resolved": "note"}),
        ("increase(X['n'], '25s') > 6", {"resolved": "note"}),
        ("X['n'] > 3", {"on": "each", "cooldown": "10s"}),
        ("X['n'] > 1", {"for_": "2 of 3", "resolved": "note"}),
    ],
)
def test_it_decides_as_for_each_does_on_a_key_for_each_value_whatever_the_restarts(when, fields):
    dice = random.Random(when)
    by = Driver(by_ip(when.replace("X", "log"), **fields | {"message": "{log}"}))
    each = Driver(rule(when.replace("X", "it"), for_each="k.*", message="{it}", **fields))
    for step in range(300):
        at, line = step * 1.7, {"ip": dice.choice("abcd"), "n": dice.randrange(6)}
        if step > 20 and "limit" in when and dice.random() < 0.2:
            by.set(at, limit=line["n"])
            each.set(at, limit=line["n"])
        else:
            by.set(at, log=line)
            each.set(at, {f"k.{line['ip']}": line})
        if dice.random() < 0.1:
            by.restart()
    told = [
        sorted((run.time_of(r), r["message"], r["outcome"]) for r in run.until(900).records())
        for run in (by, each)
    ]
    assert told[0] == told[1] and len(told[0]) > 10
    assert not by.errors


def test_a_write_with_no_value_belongs_to_nobody():
    run = Driver(by_ip("true", on="each")).set(0, log={}).set(1, log={"ip": None})
    assert (feed(run, (2, ""), (3, 0), (4, ["a", 1])).messages, run.errors) == (
        ["0", "['a', 1]"],
        [],
    )


def test_long_values_stay_apart_and_huge_ones_are_reported():
    run = feed(
        Driver(BAN), (0, "x" * 300 + "a"), (1, "x" * 300 + "b"), (2, "y" * 5000), (3, "a\nb")
    )
    run.restart()
    assert len(held(run)) == 3
    assert "4,096 characters" in run.errors[0][1]


def test_a_reboot_keeps_firings_with_the_type_of_their_value():
    run = feed(Driver(by_ip('it == 500 and count_over(log, "1m") > 0', resolved="note")), (0, 500))
    run.reboot(after=10)
    assert feed(run, (11, 404)).until(HOUR).story == [(0, "act"), (70, "resolved")]
    assert run.records()[1]["inputs"]["it"] == 500


def test_another_values_write_does_not_end_a_silence_from_before_a_reboot():
    run = feed(Driver(by_ip("age(log) > 100", resolved="note")), (0, "a")).until(200)
    run.reboot(after=10)
    assert feed(run, (220, "b"), (230, "a")).until(240).story[1:] == [(230, "resolved")]


def test_what_novel_learned_of_a_value_outlives_a_reboot():
    run = feed(Driver(by_ip("novel(log['n'])", on="each")), (0, "a", "x"), (1, "b", "x"))
    run.reboot(after=10)
    assert feed(run, (DAY, "a", "x"), (DAY + 1, "a", "y")).acts == [0, 1, DAY + 1]


def test_editing_by_starts_afresh_but_editing_a_threshold_does_not():
    run = feed(Driver(BAN), (0, "a"), (1, "a"))
    run.restart(BAN.replace(">= 3", ">= 2"))
    assert run.until(2).messages == ["a"]
    run.restart(BAN.replace('["ip"]', '["n"]'))
    assert held(run.until(3)) == []
    assert not [name for name in run.stored if "pages" in name]


def test_past_the_limit_the_oldest_quiet_value_goes_and_that_is_told(monkeypatch):
    monkeypatch.setattr(_by, "MAX_VALUES", 3)
    run = feed(Driver(BAN), *enumerate("aaabcbd"))
    assert held(run) == ["a", "b", "d"]
    assert "holds 3 values" in run.errors[0][1]
    feed(run, *enumerate("bdde", 10))
    assert held(run) == ["a", "b", "d"]
    assert "e is not followed" in run.errors[-1][1]


def test_a_full_board_forgets_old_values_says_so_and_leaves_room_for_other_windows():
    run, room = Driver(BAN), 40 * 2 * 8192
    run.engine = Engine(
        run.engine.policy, UTC, run.start, on_error=lambda *e: run.errors.append(e), room=room
    )
    run.engine.start()
    feed(run, *((n / 100, f"10.{n}") for n in range(3000)), *[(31, "new")] * 3)
    assert run.messages == ["new"] and 500 < len(held(run)) < 3000
    assert "no room" in run.errors[0][1]
    assert run.engine.saved.spare_chunks > 5


@pytest.mark.parametrize("how", [{"unless": ["big"]}, {}])
def test_rules_with_the_same_by_see_each_other_value_by_value(how):
    when = "log['n'] > 0" + " and not firing('big')" * (not how)
    run = Driver(by_ip(when, **how) + rule("log['n'] > 5", "big", "other", by="log['ip']"))
    feed(run, (10, "a", 9), (11, "b", 1)).until(12)
    assert [r["key"] for r in run.records("act") if r["rule"] == "r"] == ["b"]


def test_a_trigger_or_a_schedule_visits_every_value():
    when = 'count_over(log, "2h") > 1'
    run = Driver(by_ip(when, trigger="button", schedule="@hourly"))
    feed(run, *enumerate("ababc")).set(10, button=1).until(HOUR)
    assert (run.messages, run.acts) == (list("abab"), [10, 10, HOUR, HOUR])
    assert len({record["id"] for record in run.records()}) == 4


def test_why_shows_each_values_own_inputs():
    run = feed(Driver(BAN), *enumerate("aaab"))
    shown = [explain(run.engine, each) for each in run.engine.instances()]
    assert [(e["key"], e["state"], e["inputs"]["count_over(log, '10m')"]) for e in shown] == [
        ("a", "firing", 3),
        ("b", "quiet", 1),
    ]


def test_thousands_of_values_take_few_keys_of_the_board_and_survive_a_kill(board, tmp_path):
    def write(loop, addresses):
        for n, ip in enumerate(addresses):
            board.set("log", {"ip": ip})
            if n % 200 == 0:
                loop.step()
        loop.step()

    with started(board, tmp_path, BAN) as loop:
        write(loop, [f"10.0.{n}" for n in range(2000)] + ["10.0.7"])
    assert len(board.keys()) < 200
    with started(board, tmp_path, BAN) as loop:
        write(loop, ["10.0.7", "10.0.8"])
        loop.sender.step(0.0)
    assert (len(records(board)), tasks(board)) == (1, ["10.0.7"])
    assert [(r["key"], r["state"]) for r in rule_client.rule_states(board)] == [
        ("10.0.7", "firing")
    ]
    assert len(rule_client.explain_rule(board, "r")) == 2000


def test_pages_give_back_what_was_put_and_return_their_room():
    dice, saved, stored, expected = random.Random(1), SavedState({}, 1 << 24), {}, {}
    spare = saved.spare_chunks
    for _ in range(60):
        for _ in range(40):
            member, value = str(dice.randrange(300)), b"x" * dice.choice([0, 9, 90, 900, 9000])
            expected[member] = value
            saved.packed.put(f"kind r\n{member}", (lambda value=value: value) if value else None)
        stored = {name: page for name, page in (stored | saved.take()).items() if page}
        if dice.random() < 0.3:
            saved = SavedState(stored, 1 << 24)
            assert saved.packed.load_group("kind r") == {m: v for m, v in expected.items() if v}
    for member in expected:
        saved.packed.delete(f"kind r\n{member}")
    assert not any((stored | saved.take()).values())
    assert saved.spare_chunks == spare


@pytest.mark.parametrize(
    "fields", [{"by": "1"}, {"by": "prev(x)"}, {"by": "it"}, {"by": "x["}, {"for_each": "k.*"}]
)
def test_a_by_that_cannot_work_is_refused(fields):
    with pytest.raises(ConfigError, match=r"rule\[0\]\.by"):
        config_of(by_ip("true", **fields))


def test_a_misspelt_field_is_reported_at_once_and_until_it_is_mended():
    run = Driver(rule("exists(log)", by='log["custmer"]')).set(0, log={"customer": "ann"})
    ((_, why),) = run.errors
    assert 'did you mean "customer"?' in why
    run.restart()
    assert run.stored.keys() >= {unrouted_entry("r")}
    run.restart(rule("exists(log)", by='log["customer"]'))
    assert unrouted_entry("r") not in run.stored


@pytest.mark.parametrize(("has_ip", "reports"), [((), 1), ((2,), 0)])
def test_lines_without_the_field_are_reported_only_if_none_has_ever_had_it(has_ip, reports):
    run = Driver(BAN)
    for n in range(9):
        run.set(n * HOUR, log={"ip": "a"} if n in has_ip else {"text": "hello"})
        if n == 3:
            run.restart()
    assert len(run.errors) == reports == (unrouted_entry("r") in run.stored)


def test_the_model_sees_a_values_earlier_writes_after_a_restart(board, tmp_path):
    text = LLM + by_ip('log["n"] == 3', on="each", ask="Well?")
    with started(board, tmp_path, text) as loop:
        for n, ip in enumerate("aba"):
            board.set("log", {"ip": ip, "n": n})
        loop.step()
    board.set("log", {"ip": "a", "n": 3})
    with started(board, tmp_path, text) as loop:
        loop.step()
        (call,) = loop._engine.llm_queue.calls().values()
    seen = json.loads(call.text)["observed"]["recent_values"]["log"]
    assert [value["n"] for _, value in seen] == [3, 2, 0]

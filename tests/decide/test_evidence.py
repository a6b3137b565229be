"""What the model is shown: a rule's evidence, and long text."""

import json

import pytest
from msgspec import to_builtins

from shoal.decide import prompt
from shoald.backtest.check_report import review
from shoald.backtest.replay import Backtest, InputStep
from shoald.fields import ConfigError
from shoald.pipeline import Pipeline
from shoald.process import rule_keys
from tests.daemon.harness import Daemon
from tests.decide.driver import ACTIONS, LLM, NOON, Driver, answer, config_of, rule
from tests.decide.model import FakeModel, verdict
from tests.support import eventually


def command(name, script, *arguments):
    argv = json.dumps(["sh", "-c", script, "--", *arguments])
    return f'[action.{name}]\nkind = "command"\nargv = {argv}\n'


def observed(model):
    return json.loads(model.requests[-1][2]["messages"][1]["content"])["observed"]


def test_the_model_sees_results_and_failures_and_a_restart_runs_nothing_twice(tmp_path, board_name):
    names = ["long", "down", "gated", "web", "own"]
    text = rule("x", on="each", ask="?", evidence=names) + ACTIONS
    text += rule("y", "hangs", on="each", ask="?", evidence=["hung"])
    text += command("long", 'echo "first $1"; seq 50000; echo last', "{x}")
    text += command("down", "echo inactive; echo since noon; exit 3")
    text += command("gated", "echo run >> runs; until [ -e go ]; do sleep 0.02; done; echo opened")
    text += command("hung", "echo $$ > pid; exec sleep 100")
    text += '[action.own]\nkind = "python"\ncall = "own:look"\n'
    (tmp_path / "own.py").write_text("def look(task):\n    return {'of': task.payload['rule']}\n")
    with FakeModel(200, verdict(0)) as model, FakeModel(200, b"all is well") as web:
        text += f'[action.web]\nkind = "webhook"\nurl = "{web.url}"\n{model.table}'
        with Daemon(tmp_path, board_name, text) as daemon:
            daemon.board.set("x", "seven")
            eventually((tmp_path / "runs").exists)
            daemon.kill("decision.slow")
            daemon.kill("decision.fast")
            (tmp_path / "go").touch()
            record = eventually(lambda: daemon.board.get(rule_keys.DECISIONS))
            assert (record["outcome"], record["system"]) == ("silence", "slow")
            assert ((tmp_path / "runs").read_text(), len(model.requests)) == ("run\n", 1)
            seen = observed(model)["evidence"]
            assert seen["long"]["output"].startswith("first seven\n1\n")
            assert seen["long"]["output"].endswith("50000\nlast")
            assert "status 3" in seen["down"]["failed"]
            assert seen["down"]["output"] == "inactive\nsince noon"
            assert (seen["gated"]["output"], seen["web"]["output"]) == ("opened", "all is well")
            assert seen["own"] == {"of": "r"}
            assert record["evidence"]["own"] == '{"of": "r"}'
            assert len(record["evidence"]["long"]) < 400 and "last" in record["evidence"]["long"]
            assert len(model.requests[0][2]["messages"][1]["content"]) <= prompt.MAX_PROMPT

            old = daemon.pid("decision.slow")
            daemon.reload(text + "timeout = 1")
            daemon.pid("decision.slow", other_than=old)
            daemon.board.set("y", 1)
            eventually(lambda: len(model.requests) == 2)
            # The executor and the slow process each time it, and either may be first.
            why = observed(model)["evidence"]["hung"]["failed"]
            assert why.endswith(("within 1s", "after 1 s"))
            for pid in tmp_path.glob("pid"):
                eventually(lambda pid=pid: not (tmp_path / "/proc" / pid.read_text()[:-1]).exists())


def test_evidence_comes_from_no_model_and_goes_to_no_action():
    reply = json.dumps(to_builtins(answer(100)) | {"evidence": ["made up"]})
    assert prompt.parse_answer(reply, ["note"]).evidence is None
    run = Driver(LLM + rule("x", ask="?")).set(0, x=True)
    run.reply(1, prompt.citing(answer(100), {"top": "busy"}))
    (decision,) = run.decisions
    assert (decision.record["evidence"], decision.extra) == ({"top": '"busy"'}, {"evidence": None})


def test_a_backtest_runs_no_evidence_and_tells_the_model_so(tmp_path):
    with FakeModel(200, verdict(100)) as model:
        text = rule("x", ask="?", evidence=["look"]) + command("look", f"touch {tmp_path}/ran")
        backtest = Backtest(Pipeline.compile(config_of(text + model.table)), calls_model=True)
        assert [r["outcome"] for r in backtest.run([InputStep(NOON, {"x": 1})])] == ["act"]
    assert "not_run" in observed(model)["evidence"]["look"] and not (tmp_path / "ran").exists()


def test_a_question_waits_longer_for_its_evidence_and_keeps_it_over_a_reboot():
    run = Driver(rule("x", on="each", ask="?", evidence=["other"]) + LLM).set(0, x=1)
    run.reboot()
    assert [call.evidence[0] for call in run.calls.values()] == [["other"]]
    assert run.reply(124, answer(0)).story == [(124, "silence")]
    assert run.set(200, x=1).until(400).story[1:] == [(325, "act")]


def test_each_key_has_evidence_of_its_own():
    text = rule("it", for_each="host.*", ask="?", evidence=["other"], message="down") + LLM
    assert len(Driver(text).set(0, {"host.1": 1, "host.2": 1}).calls) == 2


@pytest.mark.parametrize(
    ("names", "why"),
    [(["nose"], r"no \[action.nose\]"), (["page"], "disturbs"), (["other", "other"], "twice")],
)
def test_evidence_that_cannot_be_run_is_refused(names, why):
    with pytest.raises(ConfigError, match=why):
        config_of(rule("x", ask="?", evidence=names) + LLM)


@pytest.mark.parametrize("room", [1000, 6000, 50_000])
def test_long_text_keeps_both_ends_and_fills_the_room_that_is_set(room):
    run = Driver(rule("x", ask="?", context=["lines"]) + LLM + f"max_prompt = {room}\n")
    run.set(0, lines=list(range(9000)), x="Traceback" + " frame" * 20_000 + " KeyError")
    (call,) = run.calls.values()
    seen = json.loads(call.text)["observed"]
    assert seen["values"]["x"].startswith("Traceback") and seen["values"]["x"].endswith("KeyError")
    assert (seen["context"]["lines"][0], seen["context"]["lines"][-1]) == (0, 8999)
    assert room // 2 < len(call.text) <= room


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"ask": "?"}, "while the model is down, slow or over its budget, it will act"),
        ({"ask": "?", "fallback": "silence"}, "over its budget, it stays silent"),
        ({"learn": True}, "`learn` is unused"),
        ({"evidence": ["other"], "urgent": True}, "`evidence` is unused"),
    ],
)
def test_check_says_what_a_rule_does_without_the_model(fields, said):
    assert said in "\n".join(review(Pipeline.compile(config_of(rule("x", **fields) + LLM))).lines)

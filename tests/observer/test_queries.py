"""Searching, paging and acting, through the routes and the commands that share their queries."""

import os
import pty
import subprocess
import time
from contextlib import closing, suppress

import numpy as np
import pytest
from click.testing import CliRunner

from shoal import ShoalError, TaskBus
from shoal.tasks.fleet.stats import RUNS_FOR_USUAL
from shoald import history, rule_client
from shoald.cli.tasks import show
from shoald.history.store import History
from shoald.observer import _attachments
from shoald.observer._key_listing import preview
from shoald.process import attachments, keys, rule_keys
from shoald.process.liveness import Tail
from shoald.queries import decisions
from tests.daemon.harness import SHOAL, environment
from tests.observer.rig import decide, work
from tests.support import eventually


@pytest.fixture
def api(observe):
    return observe()


def attempt(id, finished, outcome="done", state=None, **fields):
    return {
        "id": id,
        "kind": "resize",
        "attempt": 1,
        "outcome": outcome,
        "state": state or outcome,
        "worker": "w1",
        "submitted": finished - 1,
        "started": finished - 0.01,
        "finished": finished,
        "error": None,
        **fields,
    }


def record(api, attempts):
    with closing(History.in_file(api.state_dir, 1 << 28)) as file:
        eventually(file.has_tables)
        file.add([], attempts, "tasks", "", {})


def found(api, query=""):
    return [task["id"] for task in api.get(f"/api/task-search?{query}")["tasks"]]


def test_trouble_and_the_timeline_reach_past_any_number_of_successes(api):
    start = time.time() - 3000
    record(
        api,
        [
            attempt("lost", start, "failed", error="No ÉCLAIR"),
            attempt("slow", start + 1, slow=True),
            attempt("mended", start + 2, "lapsed", "waiting"),
            attempt("mended", start + 3),
            attempt("retried", start + 4, "failed"),
            attempt("retried", start + 5),
            *(attempt(f"ok{n}", start + 10 + n / 2) for n in range(4500)),
        ],
    )
    assert found(api, "state=trouble") == ["slow", "lost"]
    assert found(api, "text=%C3%A9clair") == found(api, "state=failed") == ["lost"]
    assert found(api, "text=outcome") == found(api, "text=%25") == []
    assert found(api, f"before={start + 10}&offset=1&limit=2") == ["mended", "slow"]
    timeline = api.get("/api/timeline?span=3600")
    assert sum(bar["count"] for bar in timeline["bars"]) == 4506 > 5 * len(timeline["bars"])
    wrong = {bar["id"]: bar["recovered"] for bar in timeline["bars"] if bar["outcome"] != "done"}
    assert wrong == {"lost": False, "mended": True, "retried": True}
    assert timeline["since"] == start


def test_a_slow_task_keeps_its_mark_in_the_history(api, board):
    bus = TaskBus(board)
    for index in range(RUNS_FOR_USUAL + 1):
        id = bus.submit("resize")
        lease = bus.claim("w1", ["resize"])
        if index == RUNS_FOR_USUAL:
            eventually(lambda: bus.status(id).slow)  # noqa: B023
        lease.complete(None)
    assert eventually(lambda: history.find_attempts(api.state_dir, id))[0]["slow"]
    bus.forget(id)
    assert id in found(api, "state=trouble")


def test_a_long_queue_buries_no_ended_task_and_can_be_paged(api, board):
    work(board, id="over")
    TaskBus(board).submit_many(
        [{"kind": "later", "id": f"t{n:02}", "delay": 99} for n in range(50)]
    )
    page = api.get("/api/task-search")
    assert sum(page["counts"].values()) == 50
    assert [task["id"] for task in page["tasks"]] == ["t00", "t01", "t02", "over"]
    assert found(api, "state=waiting&offset=48") == ["t48", "t49"]
    assert api.send("POST", "/api/tasks/t00/retry", {}).status == 409
    assert api.send("POST", "/api/tasks/t00/cancel", b"").json["state"] == "cancelled"
    assert api.send("POST", "/api/tasks/none/cancel", {}).status == 404
    assert found(api, "state=cancelled") == ["t00"]


def test_feedback_is_kept_in_the_history(api, board):
    board.declare(rule_keys.INBOX, history=8)
    board.set(rule_keys.INBOX, ["feedback", decide(board, "d1"), "like"])
    assert api.get("/api/decisions")["decisions"][0]["feedback"] == "like"
    eventually(lambda: "feedback" in (history.find_decision(api.state_dir, "d1") or {}))
    board.delete(rule_keys.INBOX)
    assert api.get("/api/decisions/d1")["feedback"] == "like"


def test_attachments_are_kept_within_their_bounds(observe, board, monkeypatch):
    monkeypatch.setattr(_attachments, "MOST_FILES", 2)
    monkeypatch.setattr(_attachments, "REST_SECONDS", 0.02)
    monkeypatch.setattr(_attachments, "EXPIRE_SECONDS", 0.05)
    api, attached = observe(), {"cam": np.zeros((32, 32), np.uint8), "level": 3}
    for id in ("d1", "d2", "../d3"):
        decide(board, id)
        attachments.hand_over(api.context, {"id": id, "attached": attached})
        eventually(lambda: not board.keys("shoal.attached.*"))
    kept = api.get("/api/decisions/d2/effects")["attachments"]
    assert kept == [{"key": "cam", "type": "image/png"}, {"key": "level", "value": 3}]
    assert api.request("GET", "/api/decisions/..%2Fd3/attachments/0").body.startswith(b"\x89PNG")
    eventually(lambda: api.request("GET", "/api/decisions/d1/attachments/0").status == 404)
    monkeypatch.setattr(_attachments, "LONGEST_SECONDS", 0)
    eventually(lambda: not list((api.state_dir / "attachments").iterdir()))


def test_an_unknown_query_field_or_kind_of_task_gets_a_warning(api):
    [warning] = api.get("/api/decisions?rul=hot")["warnings"]
    assert warning.count("rul") == 2
    assert "verbose" in api.get("/api/status?verbose=1")["warnings"][0]
    assert "x" in api.request("GET", "/metrics?x=%0A").headers["Shoal-Warning"]
    assert "warnings" not in api.get("/api/decisions?rule=hot")
    assert "no worker offers" in api.send("POST", "/api/tasks", {"kind": "a"}).json["warnings"][0]


def test_the_openapi_document_describes_every_route_and_each_write_needs_the_token(api):
    document = api.get("/api/openapi.json")
    operations = [(p, m, o) for p, each in document["paths"].items() for m, o in each.items()]
    assert len({operation["operationId"] for *_, operation in operations}) == len(operations) > 30
    for path, method, operation in operations:
        assert operation["description"], path
        assert path.count("{") == sum(each["in"] == "path" for each in operation["parameters"])
        if method != "get":
            assert api.request(method.upper(), path, b"{}").status == 401
    query = document["paths"]["/api/decisions"]["get"]["parameters"]
    assert {"rule", "text", "before"} < {each["name"] for each in query}


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (123456.78, "123,456.78"),
        (2**53 + 1, "9,007,199,254,740,993"),
        (51.5072178, "51.5072178"),
        (np.float32(0.1), "0.1"),
        (20.0, "20"),
    ],
)
def test_a_preview_has_every_digit(value, shown):
    assert preview(value) == shown


def test_an_id_may_be_given_by_a_prefix_that_only_it_has(api, board):
    board.set(keys.PATHS, {"state_dir": str(api.state_dir)})
    for id in ("abcd01", "abcd12"):
        decide(board, id)
        work(board, id=id)
    eventually(lambda: history.find_decision(api.state_dir, "abcd12"))
    board.delete(rule_keys.DECISIONS)
    assert rule_client.find_decision(board, "abcd1")["id"] == "abcd12"
    assert rule_client.find_decision(board, "abc") is None
    with pytest.raises(ShoalError, match="abcd01, abcd12"):
        rule_client.find_decision(board, "abcd")
    assert "abcd12" in CliRunner().invoke(show, ["abcd1", "--board", board.name]).stdout
    assert "several" in str(CliRunner().invoke(show, ["abcd", "--board", board.name]).exception)


def test_ls_leaves_out_shoals_own_keys_only_on_a_terminal(board):
    def on_terminal(*args):
        ours, theirs = pty.openpty()
        subprocess.run([*command, *args], stdout=theirs, stderr=theirs, env=environment())
        os.close(theirs)
        text = b""
        with open(ours, "rb", 0) as terminal, suppress(OSError):
            while True:
                text += terminal.read(4096)
        return text

    command = [*SHOAL, "ls", "--board", board.name]
    board.set("mine", 1)
    board.set("shoal.own", 1)
    listing = on_terminal()
    assert (b"mine" in listing, b"shoal.own" in listing, b"--all" in listing) == (True, False, True)
    assert b"shoal.own" in on_terminal("--all")
    assert b"shoal.own" in subprocess.check_output(command, env=environment())


def test_a_process_s_last_output_is_whole_lines():
    tail = Tail()
    tail.add("first")
    assert tail.read() == "first\n"
    tail.add("x" * 10_000)
    tail.add("last")
    assert tail.read() == "last\n"


def test_an_id_with_braces_reaches_its_route(api, board):
    decide(board, "d{1}")
    assert api.get("/api/decisions/d%7B1%7D/effects")["attachments"] == []
    assert "a{1}" in api.send("POST", "/api/approvals/a%7B1%7D/deny", {"by": "me"}).json["error"]


def test_whole_words_are_sought_before_parts_of_ids(board, tmp_path):
    board.declare(rule_keys.DECISIONS, history=8)
    for id, message in ("d1", "ticket A4, again"), ("d2", "approve 0fa4c2"), ("d3", "ticket a41"):
        board.set(rule_keys.DECISIONS, decide(board, "d0") | {"id": id, "message": message})
    for text, ids in ("a4", ["d1"]), ("fa4", ["d2"]):
        assert [each["id"] for each in decisions.search_words(board, tmp_path, text, 5)] == ids

import gzip
import http.client
import io
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import quote

import numpy as np
import pytest
from matplotlib.image import imread
from prometheus_client.parser import text_string_to_metric_families

from shoal import ShoalError, TaskBus
from shoald.history import find_decision
from shoald.observer import _server
from shoald.process import action_keys, keys
from shoald.process.telemetry import Metrics
from tests.observer.rig import decide, pose_as_hive, pose_as_supervisor, work
from tests.support import eventually, program


@pytest.fixture
def api(observe, monkeypatch):
    monkeypatch.setattr(_server, "SAMPLE_SECONDS", 0.1)
    return observe()


def test_values_are_written_and_read(api, board):
    key = "odd key/with {braces} ü?#%"
    path = f"/api/keys/{quote(key, safe='')}"
    version = api.send("PUT", path, {"value": {"a": [1, None]}, "ttl": 3600}).json["version"]
    assert board.get(key) == api.get(path)["value"] == {"a": [1, None]}
    assert board.stats()["keys"][key]["ttl"] > 3000
    assert api.send("PUT", path, {"value": 2, "if_version": version}).status == 200
    assert api.send("PUT", path, {"value": 3, "if_version": version}).status == 409
    assert board.get(key) == 2


def test_keys_come_in_pages_and_shoals_own_only_on_request(api, board):
    for index in range(30):
        board.set(f"k.{index:02}", index)
    board.set("long", list(range(100_000)))
    board.set("nan", float("nan"))
    page = api.get("/api/keys?match=k.*&offset=10&limit=2")
    assert page["total"] == 30
    assert [(row["key"], row["preview"]) for row in page["keys"]] == [
        ("k.10", "10"),
        ("k.11", "11"),
    ]
    rows = api.get("/api/keys")["keys"]
    assert len(rows) == 32
    assert all(len(row["preview"]) <= 121 for row in rows)
    assert api.get("/api/keys?own=true")["total"] > 32


def test_a_number_that_was_listed_gains_a_trend(api, board):
    board.declare("level", history=8)
    for level in (1, 2, float("inf"), 4):
        board.set("level", level)
    assert api.get("/api/keys")["keys"][0]["trend"][:4] == [1, 2, None, 4]
    board.set("level", 9)
    eventually(lambda: api.get("/api/keys")["keys"][0]["trend"][-1] == 9)


def test_any_number_has_a_preview_and_spoils_no_trend(api, board):
    board.set("huge", 1)
    board.set("small", np.float32(2.5))
    api.get("/api/keys")
    board.set("huge", 10**400)
    eventually(lambda: api.get("/api/keys")["keys"][0]["trend"][-2:] == [None, None])
    small = api.get("/api/keys")["keys"][1]
    assert (small["preview"], small["trend"][-1]) == ("2.5", 2.5)


def test_refused_requests_change_nothing(api, board):
    body = b'{"value": 1}'
    assert api.request("PUT", "/api/keys/a", body).status == 401
    assert api.request("PUT", "/api/keys/a", body, Authorization="Bearer no").status == 401
    assert api.request("POST", "/api/tasks", b'{"kind": "a"}').status == 401
    assert api.request("POST", "/api/decisions/a/feedback", b'{"kind": "like"}').status == 401
    assert api.send("PUT", "/api/keys/a", body, Origin="http://other.example").status == 403
    assert api.send("PUT", "/api/keys/a", body, Host="other.example").status == 403
    assert api.send("PUT", f"/api/keys/{keys.RELOAD}", body).status == 403
    for path in ("/", "/healthz", "/metrics", "/api/keys"):
        assert api.request("GET", path, Host="other.example").status == 403
    assert "a" not in board
    assert keys.RELOAD not in board
    assert TaskBus(board).tasks() == []


def test_a_body_over_the_limit_is_refused_however_it_comes(api, board):
    body = b'{"value": "%s"}' % (b"x" * _server.MAX_BODY)
    token = {"Authorization": f"Bearer {api.token}"}
    answers = [
        api.send("PUT", "/api/keys/a", body),
        api.request("PUT", "/api/keys/a", iter([body]), **token),
        api.send("PUT", "/api/keys/a", gzip.compress(body), **{"Content-Encoding": "gzip"}),
    ]
    assert [answer.status for answer in answers] == [413] * 3
    assert "a" not in board


def test_a_mistake_gets_its_status_and_a_reason(api, board):
    board.declare("typed", type=int)
    board.set(action_keys.PARAMETERS, {"pay": {"properties": {"amount": {"type": "number"}}}})
    cases = [
        ("PUT", "/api/keys/a", b"{", 400, "truncated"),
        ("PUT", "/api/keys/a", b'{"value": "\xff"}', 400, "UTF-8"),
        ("PUT", "/api/keys/a", {}, 400, "value"),
        ("PUT", "/api/keys/a", {"value": 1, "tll": 5}, 400, "tll"),
        ("PUT", "/api/keys/a", {"value": 1, "ttl": "soon"}, 400, "ttl"),
        ("PUT", "/api/keys/a", b'{"value": %s}' % (b"[" * 40 + b"]" * 40), 400, "nested"),
        ("PUT", "/api/keys/a", b"[" * 100_000, 400, "nested"),
        ("PUT", "/api/keys/" + "k" * 121, {"value": 1}, 400, "120"),
        ("PUT", "/api/keys/typed", {"value": "text"}, 409, "int"),
        ("POST", "/api/tasks", {"kind": "a", "attempts": 0}, 400, "attempts"),
        ("POST", "/api/tasks", {"kind": "pay", "payload": {"amount": "5"}}, 400, "type number"),
        ("POST", "/api/tasks", {"kind": "pay", "payload": {"rush": 1}}, 400, "rush is unknown"),
        ("POST", "/api/decisions/none/feedback", {"kind": "love"}, 400, "love"),
        ("POST", "/api/decisions/none/feedback", {"kind": "like"}, 404, "none"),
        ("GET", "/api/keys?limit=0", b"", 400, "limit"),
        ("GET", "/api/keys/absent", b"", 404, "absent"),
        ("GET", "/api/tasks/absent", b"", 404, "absent"),
        ("GET", "/api/frames/typed", b"", 404, "no image"),
        ("GET", "/api/swarm", b"", 404, "no swarm"),
        ("GET", "/static/../api.py", b"", 404, "not found"),
        ("DELETE", "/api/keys/a", b"", 405, "not allowed"),
    ]
    for method, path, body, status, word in cases:
        answer = api.send(method, path, body)
        assert (answer.status, word in answer.json["error"]) == (status, True), (path, answer.body)
    assert "a" not in board and not TaskBus(board).tasks()


def test_a_task_is_taken_and_followed_to_its_result(api, board):
    task = {"kind": "resize", "payload": {"side": 64}, "id": "a/1", "timeout": 60}
    assert api.send("POST", "/api/tasks", task).json["id"] == "a/1"
    assert [t["state"] for t in api.get("/api/tasks?state=unfinished")["tasks"]] == ["ready"]
    lease = TaskBus(board).claim("w1", ["resize"])
    assert lease.task.payload == api.get("/api/tasks/a%2F1")["payload"] == {"side": 64}
    lease.complete([64, 64])
    assert api.get("/api/tasks/a%2F1")["result"] == [64, 64]
    ended = api.get("/api/attempts")
    assert [(a["worker"], a["outcome"]) for a in ended["attempts"]] == [("w1", "done")]
    assert api.get(f"/api/attempts?after={ended['cursor']}")["attempts"] == []


def test_decisions_are_listed_once_from_the_board_and_the_history(api, board):
    def ids(query=""):
        return [decision["id"] for decision in api.get(f"/api/decisions?{query}")["decisions"]]

    now = time.time()
    decide(board, "old", at=now - 10, rule="cold", outcome="held")
    for index in range(300):
        decide(board, f"d{index}", at=now + index / 1000)
    eventually(lambda: find_decision(api.state_dir, "d299"))
    decide(board, "new", at=now + 1)
    assert ids("limit=3") == ["new", "d299", "d298"]
    assert ids("rule=cold") == ids("outcome=held") == ids(f"before={now - 1}") == ["old"]
    assert api.get("/api/decisions/old")["inputs"] == {"temp": 91.5}


def test_images_are_found_and_served_as_png(api, board):
    image = np.random.default_rng(1).integers(0, 256, (720, 1280, 3), np.uint8)
    board.set("cam", image)
    board.set("grey", image[:32, :48, 0])
    board.set("scan", np.zeros((64, 64), np.float32))
    frames = api.get("/api/frames")["frames"]
    assert [(f["key"], f["width"]) for f in frames] == [("cam", 1280), ("grey", 48)]
    for key, expected in (("cam", image[::2, ::2, ::-1]), ("grey", image[:32, :48, 0])):
        pixels = imread(io.BytesIO(api.request("GET", f"/api/frames/{key}").body))
        np.testing.assert_array_equal(np.rint(pixels * 255), expected)


def test_health_follows_the_children(api, board):
    def health():
        answer = api.request("GET", "/healthz")
        return answer.status, answer.body

    assert health() == (503, b"stopped\n")
    pose_as_supervisor(board)
    child = {"phase": "backoff", "pid": None, "restarts": 1, "since": 0.0, "error": "exited"}
    board.set(keys.PROCESS + "executor", child)
    assert health() == (503, b"degraded\n")
    board.set(keys.PROCESS + "executor", child | {"phase": "running"})
    assert health() == (200, b"healthy\n")


def samples(text):
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(text.decode())
        for sample in family.samples
    }


def test_metrics_are_right_and_pass_promtool(observe, board):
    odd = 'a"b\\c'
    metrics = Metrics(board, "decision.fast")
    metrics.count("rule_errors", rule=odd + "\n")
    for seconds in (0.001, 0.0011, 20_000):
        metrics.observe("decision", seconds, system="fast")
    metrics.flush()
    first = observe()
    for error in (None, None, "no"):
        work(board, odd, error=error)
    first.stop()
    work(board, odd)
    TaskBus(board).submit("later")
    pose_as_hive(board, name=odd)
    api = observe()
    attempts = ("shoal_task_response_seconds_count", odd)
    eventually(lambda: samples(api.request("GET", "/metrics").body).get(attempts) == 4)
    text = api.request("GET", "/metrics").body
    found = samples(text)
    assert all(name.startswith("shoal_") for name, *_ in found)
    assert found["shoal_task_attempts_total", odd, "done"] == 3
    assert found["shoal_task_success_ratio",] == 0.75
    assert found["shoal_queue_length", "ready"] == 1
    assert found["shoal_hive_node_up", odd] == found["shoal_hive_nodes", "busy"] == 0
    assert found["shoal_hive_queen", "tasks", "edge1"] == found["shoal_hive_nodes", "offline"] == 1
    buckets = [
        found["shoal_decision_seconds_bucket", le, "fast"] for le in ("0.001", "1.0", "+Inf")
    ]
    assert buckets == [1, 2, 3]
    check = subprocess.run(
        [program("promtool"), "check", "metrics"], input=text, capture_output=True
    )
    assert (check.returncode, check.stdout + check.stderr) == (0, b"")


def test_a_first_restart_is_a_rise_from_zero(api, board):
    def restarts():
        return samples(api.request("GET", "/metrics").body)["shoal_restarts_total", "exit", "swarm"]

    board.set(keys.PROCESS + "swarm", {"phase": "running", "pid": None, "error": None})
    assert restarts() == 0
    supervisor = Metrics(board, "supervisor")
    supervisor.count("restarts", process="swarm", cause="exit")
    supervisor.flush()
    assert restarts() == 1


def test_a_node_that_is_cut_off_vouches_for_no_other(api, board):
    pose_as_hive(board, error="no answer")
    found = samples(api.request("GET", "/metrics").body)
    assert {name: n for name, n in found.items() if "hive" in name[0]} == {
        ("shoal_hive_connected",): 0
    }


def test_secrets_are_hidden_in_errors_and_decisions(observe, board, monkeypatch):
    monkeypatch.setenv("PROXY", "hunter2-secret.example")
    api = observe('hosts = ["${PROXY}"]')
    id = work(board, error="cannot reach hunter2-secret.example")
    eventually(lambda: api.get(f"/api/tasks/{id}")["history"])
    decide(
        board,
        "d1",
        inputs={"log": {"lines": ["cannot reach hunter2-secret.example"]}},
        topic="hunter2-secret.example",
    )
    for path in ("/api/attempts", "/api/tasks", f"/api/tasks/{id}", "/api/decisions"):
        text = api.request("GET", path).body
        assert b"cannot reach ${PROXY}" in text
        assert b"hunter2" not in text


def test_stalled_clients_and_blocked_writes_hold_up_no_reader(api, board):
    board.set("big", "x" * 4_000_000)
    host, port = api.address.split(":")
    requests = [b"GET /api/keys/big HTTP/1.1\r\nHost: localhost\r\n\r\n", b"GET / HT"] * 4
    clients = [socket.create_connection((host, port)) for _ in requests]
    for client, request in zip(clients, requests, strict=True):
        client.sendall(request)
    with ThreadPoolExecutor(4) as threads:
        with board.write_lock("held"):
            writes = [
                threads.submit(api.send, "PUT", "/api/keys/held", {"value": n}) for n in range(4)
            ]
            assert api.get("/api/status")["name"] == board.name
            assert not any(write.done() for write in writes)
        assert [write.result().status for write in writes] == [200] * 4
    for client in clients:
        client.close()


def test_idle_connections_cannot_pile_up(api, board, monkeypatch):
    monkeypatch.setattr(_server, "MAX_CONNECTIONS", 4)
    with ExitStack() as stack:
        clients = []
        for _ in range(6):
            client = http.client.HTTPConnection(api.address, timeout=60)
            clients.append(stack.enter_context(closing(client)))
            client.request("GET", "/healthz")
            client.getresponse().read()
        assert [client.sock.recv(1) for client in clients[:2]] == [b"", b""]
        clients[2].request("GET", "/api/status")
        assert clients[2].getresponse().status == 200


def test_a_taken_port_is_one_clear_error_and_costs_no_history(observe, board, tmp_path):
    decide(board, "d1")
    with socket.create_server(("127.0.0.1", 0)) as other:
        address = f"127.0.0.1:{other.getsockname()[1]}"
        with pytest.raises(ShoalError, match=f"cannot listen on {address}: Address already in use"):
            observe(listen=address)
    assert find_decision(tmp_path / "state", "d1")

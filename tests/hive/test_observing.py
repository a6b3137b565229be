"""What a node's listener shows of its hive."""

from types import SimpleNamespace

import pytest

from shoal import TaskBus, plans
from shoald.observer._task_routes import TaskRoutes, TaskSearchQuery, TimelineQuery
from shoald.queries.tasks import TaskSearch
from tests.observer.rig import Client
from tests.support import eventually

NODE = '[observer]\nlisten = "127.0.0.1:0"\n[worker.w.handlers]\nname = "builtins:repr"'


def test_a_node_shows_and_cancels_the_hives_tasks_and_follows_its_plans(server, hive, start_node):
    node = start_node("edge1", server.url, NODE)
    api, bus = Client(node.board, node.state_dir), TaskBus(hive)
    eventually(bus.cards)
    result = plans.run(bus, plans.Plan({"only": {"kind": "name"}}, "nightly"), timeout=30)
    bus.submit("name", id="later", delay=3600)
    TaskBus(node.board).submit("other", id="local", delay=3600)

    def listed():
        tasks = api.get("/api/task-search")["tasks"]
        return sorted((task["id"].partition(".")[0], task["hive"]) for task in tasks)

    eventually(lambda: listed() == [("later", True), ("local", False), ("only", True)])
    [bar] = api.get("/api/timeline")["bars"]
    assert bar["worker"].startswith("edge1:")
    [run] = api.get("/api/plans")["plans"]
    plan = api.get(f"/api/plans/{run['id']}")
    assert (plan["state"], plan["result"]) == ("done", result)
    task = api.get(f"/api/tasks/{plan['steps'][0]['task']}?hive=true")
    assert [attempt["outcome"] for attempt in task["history"]] == ["done"]
    assert api.send("POST", "/api/tasks/later/cancel", {"hive": True}).status == 200
    assert bus.status("later").state == "cancelled"


@pytest.mark.parametrize("answers", [0, 1, 2])
def test_a_hive_that_is_lost_in_mid_request_is_reported_and_asked_no_more(board, answers):
    context = SimpleNamespace(board=board, state_dir=None, hide=str)
    routes, asked = TaskRoutes(context, TaskBus(board), hive=object()), []

    def source(hive):
        asked.append(hive)
        if len(asked) > answers:
            raise ConnectionError("no route")
        return TaskSearch(TaskBus(board), None)

    routes._source = source
    for route, query in (routes.search, TaskSearchQuery()), (routes.timeline, TimelineQuery()):
        asked.clear()
        assert route(query)["warnings"] == ["the hive's are left out: no route"]
        assert len(asked) == answers + 1
    with pytest.raises(ConnectionError, match="no route"):  # and not "there is no run"
        routes.plan("nightly")

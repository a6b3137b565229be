"""States, pheromones, the succession, the health report, and who gets a task first."""

import time

import pytest

from shoal import ShoalError, TaskBus
from shoal.hive import _pheromones, preference
from shoal.hive.directory import Directory, Node, forget
from shoal.hive.health import diagnose
from shoal.hive.layout import FORMAT_KEY, NODE_, STATUS, initialize
from shoal.hive.preference import NodePreference
from shoal.hive.queen import Queen
from shoal.hive.reporter import NodeReporter
from shoal.tasks.dispatch import Fifo
from shoal.tasks.record import TaskRecord
from shoal.tasks.worker_info import WorkerInfo
from shoald.config.hive import node_name
from shoald.hive_client import is_mended
from tests.support import eventually


def node(id, running=0, failed=False, slots=2, beat=5.0, domain="tasks", **fields):
    worker = {"name": "w", "kinds": ["job"], "slots": slots, "running": running, "failed": failed}
    return Node(id, id, domain, beat, workers=[worker], **fields)


def directory(*nodes, queen=None, offers=None, now=100.0):
    queens = {"tasks": queen} if queen else {}
    return Directory(now, {each.id: each for each in nodes}, queens, {"tasks": offers or {}})


def status(*nodes, offers=None):
    """As the first of the nodes would publish it."""
    described = directory(*nodes).describe()
    return {"node": nodes[0].id, "domain": "tasks", "nodes": described, "offers": offers or {}}


@pytest.mark.parametrize(
    ("fields", "state"),
    [
        ({"age": 14.9}, "online"),
        ({"slots": 0}, "online"),
        ({"running": 2}, "busy"),
        ({"failed": True}, "degraded"),
        ({"age": 15.0}, "degraded"),
        ({"age": 30.0}, "offline"),
        ({"left": True}, "offline"),
        ({"age": 89.0, "beat": 30.0}, "online"),
        ({"age": 179.0, "beat": 30.0}, "degraded"),
    ],
)
def test_a_state_follows_from_the_report_and_its_age(fields, state):
    assert node("a", **fields).condition[0] == state


def test_pheromones_add_up_halve_and_vanish():
    trails = _pheromones.updated({"a": 8.0, "b": 0.015}, 60.0, 5.0, {"a": 1, "c": 2})
    assert trails == {"a": 5.0, "c": 2.0}
    assert _pheromones.updated(trails, -9.0, 5.0) == trails
    assert len(_pheromones.updated({}, 0.0, 5.0, dict.fromkeys(map(str, range(999)), 1))) == 200


def test_the_live_worker_with_the_strongest_pheromone_is_first_in_the_succession():
    nodes = directory(
        node("new", heartbeat=1.0),
        node("idle", heartbeat=17.0, slots=0),
        node("silent", heartbeat=99.0, age=15.0),
        node("strong", heartbeat=9.0, done={"job": 20.0}),
        node("steady", heartbeat=17.0),
        node("foreign", heartbeat=99.0, domain="other"),
    )
    assert nodes.succession("tasks") == ["strong", "steady", "new", "idle"]


def test_each_heir_stands_a_beat_after_the_one_before(board, hive):
    reporter = NodeReporter(board, hive, TaskBus(hive), "b", 5.0, {})
    heirs = node("a", heartbeat=9.0), node("b")
    calls = [reporter.should_stand(directory(*heirs, now=now)) for now in (100, 104.9, 105)]
    assert calls == [False, False, True]
    assert not reporter.should_stand(directory(*heirs, queen="a", now=106))
    assert not reporter.should_stand(directory(*heirs, now=200))
    assert reporter.should_stand(directory(*heirs, queen="b"))


def test_a_node_sees_those_that_were_live_when_it_reported():
    nodes = directory(node("a", misses=["b"], age=2), node("b"), node("c"), node("d", joined=99))
    assert nodes.seen_by(nodes.nodes["a"]) == ["c"]


def test_two_machines_cannot_be_one_node_and_a_gone_one_can_be_forgotten(board, hive):
    first = NodeReporter(board, hive, TaskBus(hive), "a", 60.0, {})
    assert first.beat().nodes["a"].heartbeat < first.beat().nodes["a"].heartbeat
    second = NodeReporter(hive, hive, TaskBus(hive), "a", 60.0, {})
    with pytest.raises(ShoalError, match='another machine is node "a"'):
        second.beat()
    with pytest.raises(ShoalError, match="at work"):
        forget(hive, "a")
    first.leave()
    second.beat()
    second.leave()
    hive.set("a.alarm", 1)
    hive.set("ab.alarm", 1)
    for name in "*", "shoal", "nobody":
        with pytest.raises(ShoalError, match="has no node"):
            forget(hive, name)
    assert forget(hive, "a") == 1
    assert hive.keys("a*") == ["ab.alarm"] and not Directory.read(hive).nodes


def test_a_newer_hive_is_refused(hive):
    hive.set(FORMAT_KEY, 3)
    with pytest.raises(ShoalError, match="has format 3"):
        initialize(hive)


def test_the_doctor_names_each_trouble_with_a_remedy():
    assert {found.level for found in diagnose(directory(node("a"), queen="a"))} == {"ok"}
    nodes = node("a", failed=True), node("b", age=31), node("c", skew=-40.0), node("d", left=True)
    report = diagnose(directory(*nodes, offers={"job": 9.0, "paint": 2.0}))
    assert [(found.level, found.check) for found in report if found.remedy] == [
        ("problem", "node a"),
        ("problem", "node b"),
        ("warning", "clock c"),
        ("warning", "node d"),
        ("warning", "queen"),
        ("warning", "kind paint"),
    ]


def lapsed(worker, attempt=1):
    return TaskRecord("t", "job", attempt=attempt, worker=worker, error=f"worker {worker} died")


def chosen(board, record, nodes, free):
    board.set(STATUS, status(*nodes))
    policy = NodePreference(Fifo(), board)
    policy.add(record)
    pair = policy.choose([WorkerInfo(f"{each}:w/0", ["job"]) for each in free], time.time())
    return pair and pair[0].id.partition(":")[0]


def test_a_failed_workers_task_is_left_first_to_its_own_node(board):
    nodes = node("me"), node("home"), node("gone", age=15), node("bare", slots=0)
    assert chosen(board, lapsed("home:w/0"), nodes, ["me"]) is None
    assert chosen(board, lapsed("home:w/0"), nodes, ["me", "home"]) == "home"
    for record in *map(lapsed, ("me:w/0", "gone:w/0", "bare:w/0", "x-1")), lapsed("home:w/0", 2):
        assert chosen(board, record, nodes, ["me"]) == "me"


def test_the_free_node_with_the_strongest_done_trail_gets_the_task(board):
    nodes = node("new"), node("idle"), node("weak", done={"job": 1}), node("best", done={"job": 9})
    for free, winner in (
        (["new", "weak", "best"], "best"),
        (["new", "weak"], "weak"),
        (["idle", "new"], "idle"),
    ):
        assert chosen(board, TaskRecord("t", "job"), nodes, free) == winner


def test_a_task_that_its_own_node_does_not_take_goes_to_any(board, monkeypatch):
    monkeypatch.setattr(preference, "RETRY_AT_HOME_SECONDS", 0.2)
    board.set(STATUS, status(node("me"), node("home")))
    policy, free = NodePreference(Fifo(), board), [WorkerInfo("me:w/0", ["job"])]
    began = time.monotonic()
    policy.add(record := lapsed("home:w/0"))
    assert policy.patience <= 0.2
    assert eventually(lambda: policy.choose(free, time.time()))[1] is record
    assert time.monotonic() - began >= 0.2 and policy.patience is None


def test_a_silent_node_is_neither_at_work_nor_queen():
    (shown,) = directory(node("a", running=2, age=15), queen="a").describe()
    assert (shown["running"], shown["workers"][0]["running"], shown["queen"]) == (0, 0, False)


def test_an_alert_stands_only_while_its_trouble_does():
    report = [list(found) for found in diagnose(directory(node("a"), node("b", age=99)))]
    topics = "hive", "hive:node a", "hive:node b", "hive:keys", "journal"
    joined, cut_off = ({"connected": each, "report": report} for each in (True, False))
    assert [topic for topic in topics if is_mended(topic, joined)] == ["hive", "hive:node a"]
    assert not any(is_mended(topic, each) for topic in topics for each in (cut_off, None))


class Beats:
    """Reporters on one hive, of which "q" is the queen's."""

    def __init__(self, board, hive, names):
        self.hive, self.queen = hive, Queen.elect(bus := TaskBus(hive), "q", 60.0)
        self.nodes = {name: NodeReporter(board, hive, bus, name, 60.0, {}) for name in names}
        for reporter in self.nodes.values():
            reporter.beat()
        self.of_queen()

    def of_queen(self):
        self.nodes["q"].beat(is_queen=True)
        self.queen.publish_pulses(self.nodes["q"].reports.digest())

    def of(self, name, monkeypatch):
        """The nodes that it sees, and the others whose reports it read."""
        read, read_many = set(), self.hive.read_many

        def spy(keys):
            read.update(keys := list(keys))
            return read_many(keys)

        with monkeypatch.context() as patch:
            patch.setattr(self.hive, "read_many", spy)
            seen = self.nodes[name].beat().nodes
        return seen, {key.removeprefix(NODE_) for key in read if key.startswith(NODE_)} - {name}


def test_a_beat_reads_only_the_reports_that_changed(board, hive, monkeypatch):
    beats = Beats(board, hive, "bcdqa")
    beats.nodes["b"].beat()
    beats.nodes["c"].leave()
    beats.nodes["d"].leave()
    forget(hive, "d")
    NodeReporter(board, hive, TaskBus(hive), "e", 60.0, {}).beat()
    beats.of_queen()
    seen, read = beats.of("a", monkeypatch)
    assert read == {"c", "e"} and list(seen) == list("abceq")
    assert seen["c"].left and seen["b"].heartbeat == pytest.approx(2, abs=0.1)
    assert beats.of("a", monkeypatch)[1] == set()


@pytest.mark.parametrize("was_paused", [False, True])
def test_a_node_is_never_called_late_on_the_queens_word_alone(board, hive, monkeypatch, was_paused):
    beats = Beats(board, hive, "qa")
    quick = NodeReporter(board, hive, TaskBus(hive), "quick", 0.3, {})
    quick.beat()
    beats.of_queen()
    beats.of("a", monkeypatch)
    eventually(lambda: not Directory.read(hive).nodes["quick"].live)
    quick.beat()
    if was_paused:  # between reading the reports and publishing her digest of them
        beats.queen.publish_pulses(beats.nodes["q"].reports.digest())
    seen, read = beats.of("a", monkeypatch)
    assert read == {"quick"} and seen["quick"].live


def test_a_hive_of_format_1_is_raised_so_that_its_nodes_leave(hive):
    old = hive.set(FORMAT_KEY, 1)
    assert initialize(hive) == initialize(hive) > old and hive.get(FORMAT_KEY) == 2


@pytest.mark.parametrize(
    ("host", "name"),
    [
        ("edge-3.example.org", "edge_3"),
        ("3f2a", "node_3f2a"),
        ("shoal", "node_shoal"),
        ("", "node_"),
    ],
)
def test_a_host_name_becomes_an_identifier(host, name):
    assert node_name(host) == name


def test_long_host_names_stay_apart():
    names = {node_name("x" * 60 + end) for end in "ab"}
    assert len(names) == 2 and {len(name) for name in names} == {32}

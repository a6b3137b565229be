"""What happens to results, and to tasks that end, on a board that fills up."""

import math
import random
import subprocess
import sys
import threading
from contextlib import suppress

import pytest

import shoal
from shoal import Blackboard, BoardFull, TaskBus, TaskFailed, Worker
from shoal.tasks.queries import describe_task
from shoal.tasks.task import UnknownTask
from tests.hive.servers import Redis, open_board
from tests.support import eventually

MIB = 1 << 20


@pytest.fixture
def board(board_name):
    with Blackboard(board_name, size=64 * MIB) as board:
        yield board


def finish(bus, result, **options):
    task_id = bus.submit("k", **options)
    bus.claim("w", ["k"]).complete(result)
    return task_id


def alerts(bus):
    return [entry.value[1] for entry in bus.board.history(bus._keys.alerts)]


def fill(board):
    """Until not a byte or a key is left."""
    count = 0
    for size in MIB, 32768, 4096, 512, 100, 0:
        with suppress(BoardFull):
            while True:
                board.set(f"filler.{count}", bytes(size))
                count += 1


def test_unread_results_stay_while_there_is_room(bus):
    bus.board.set("weights", bytes(36 * MIB))
    ids = [finish(bus, bytes(3000)) for _ in range(1500)]
    assert all(bus.result(task_id) == bytes(3000) for task_id in ids)


def test_read_results_give_way_to_a_process_that_knows_nothing_of_tasks(bus):
    unread = finish(bus, bytes(MIB))
    for _ in range(25):
        bus.result(finish(bus, bytes(MIB)))
    code = f"import shoal; shoal.Blackboard({bus.board.name!r}).set('frame', bytes(35 << 20))"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert bus.result(unread) == bytes(MIB)
    assert (bus.dropped(), alerts(bus), bus.board.check()) == (0, [], [])


def test_read_results_give_up_their_keys_before_any_unread_one_goes(open_either):
    bus, other = TaskBus(open_either(max_keys=256)), open_either()
    unread = [finish(bus, n) for n in range(20)]
    for n in range(200):
        assert bus.result(finish(bus, n)) == n
    for n in range(200):
        other.set(f"mine.{n}", n)
    assert bus.dropped() == 0
    assert [bus.status(task_id).state for task_id in unread] == ["done"] * 20


def test_disposable_results_go_without_an_alert(open_either):
    bus = TaskBus(open_either(max_keys=128), disposable=True)
    for n in range(200):
        finish(bus, n)
    assert (bus.dropped(), alerts(bus)) == (0, [])


def test_a_large_unread_result_that_is_dropped_is_counted_alerted_and_named(bus):
    ids, dropped = [finish(bus, bytes(MIB)) for _ in range(60)], 0
    assert "dropped unread" in describe_task(bus, ids[0])["error"]
    for task_id in ids:
        try:
            assert bus.result(task_id) == bytes(MIB)
        except shoal.ResultDropped as error:
            assert task_id == ids[dropped] and "no room" in str(error)
            dropped += 1
    assert 10 < dropped == bus.dropped() < 20
    assert len(alerts(bus)) == 1 and "nobody has read" in alerts(bus)[0]


def test_small_unread_results_that_are_dropped_are_counted_exactly(open_either):
    bus = TaskBus(open_either(max_keys=128))
    ids = [finish(bus, n) for n in range(200)]
    assert bus.dropped() == 200 - len(bus.tasks()) > 0
    for task_id in ids[: bus.dropped()]:
        with pytest.raises(shoal.ResultDropped, match=f"{task_id} has ended, but its result was"):
            bus.result(task_id)
    with pytest.raises(UnknownTask, match="never submitted") as unknown:
        bus.result("another")
    assert not isinstance(unknown.value, shoal.ResultDropped)


def test_only_the_latest_dropped_results_are_remembered_by_name(board_name):
    with Blackboard(board_name, max_keys=128) as board:
        bus = TaskBus(board)
        ids = [finish(bus, n) for n in range(1500)]
        assert len(board.keys(bus._keys.dropped + ".*")) == 2
        for task_id in ids[bus.dropped() - 512 : bus.dropped()]:
            with pytest.raises(shoal.ResultDropped):
                bus.status(task_id)
        with pytest.raises(UnknownTask, match=f"among the {bus.dropped():,} that were dropped"):
            bus.result(ids[0])


def test_a_result_that_is_awaited_after_it_ended_outlasts_newer_ones(board_name):
    with Blackboard(board_name, max_keys=128) as board:
        bus = TaskBus(board)
        ids = [finish(bus, n) for n in range(20)]
        bus.submit("later", after=ids)
        for n in range(300):
            finish(bus, n)
        assert bus.dropped() and [bus.result(task_id) for task_id in ids] == list(range(20))


def test_unread_results_give_up_their_keys_to_any_write_but_for_the_newest(open_either):
    bus, other = TaskBus(open_either(max_keys=256)), open_either()
    ids = [finish(bus, n) for n in range(190)]
    assert bus.dropped() == 0
    for n in range(128):
        other.set(f"mine.{n}", n)
    assert 0 < bus.dropped() == 190 - len(bus.tasks()) < 128
    assert len(alerts(bus)) == 1
    with pytest.raises(BoardFull):
        for n in range(256):
            other.set(f"mine.{n}", n)
    assert [status.id for status in bus.tasks()] == ids[:-33:-1]
    with pytest.raises(shoal.ResultDropped):
        bus.result(ids[0])


def test_they_do_so_for_a_process_that_knows_nothing_of_tasks(board_name):
    with Blackboard(board_name, max_keys=256) as board:
        bus = TaskBus(board)
        for n in range(190):
            finish(bus, n)
        code = f"import shoal; b = shoal.Blackboard({board_name!r})\n"
        code += "for n in range(128): b.set(str(n), n)"
        subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
        assert bus.dropped() == 190 - len(bus.tasks()) > 0 and board.check() == []


def test_what_could_never_fit_costs_no_result(bus):
    ids = [finish(bus, bytes(MIB)) for _ in range(10)]
    with pytest.raises(BoardFull):
        bus.submit("k", bytes(60 * MIB))
    with pytest.raises(BoardFull):
        finish(bus, bytes(60 * MIB))
    with pytest.raises(BoardFull):
        bus.board.set("weights", bytes(60 * MIB))
    assert all(bus.result(task_id) for task_id in ids)


@pytest.mark.parametrize("size", [MIB, 200_000])
def test_unread_results_give_up_their_memory_to_any_write_but_for_the_newest(bus, size):
    # With long ids, the history of attempts would leave small blocks between the results.
    awaited = finish(bus, bytes(size), id="awaited")
    bus.submit("later", after=[awaited])
    ids = [finish(bus, bytes(size), id=str(n)) for n in range(40 * MIB // size)]
    code = f"import shoal; shoal.Blackboard({bus.board.name!r}).set('frame', bytes(15 << 20))"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    assert 0 < bus.dropped() < len(ids) * 2 // 3 and len(alerts(bus)) == 1
    with pytest.raises(shoal.ResultDropped):
        bus.result(ids[0])
    fill(bus.board)
    assert bus.dropped() >= len(ids) - 2 * MIB // size
    assert bus.result(ids[-1]) == bus.result(awaited) == bytes(size)
    assert bus.board.check() == []


def test_they_do_so_on_a_redis_server_that_is_past_its_limit():
    with Redis() as server, open_board(server.url) as board:
        bus = TaskBus(board)
        ids = [finish(bus, bytes(MIB)) for _ in range(16)]
        used = server.client.info()["used_memory"]
        server.client.config_set("maxmemory", MIB)
        with pytest.raises(BoardFull):
            board.set("mine", 1)
        assert bus.dropped() == 0
        server.client.config_set("maxmemory", used - 2 * MIB)
        board.set("mine", 1)
        assert 0 < bus.dropped() < 8 and bus.result(ids[-1]) == bytes(MIB)
        with pytest.raises(shoal.ResultDropped):
            bus.result(ids[0])


def test_a_write_that_fits_between_no_two_keys_costs_only_some_results(bus):
    for n in range(40):
        finish(bus, bytes(MIB))
        bus.board.set(f"mine.{n}", bytes(5000))
    with pytest.raises(BoardFull, match="in smaller pieces"):
        bus.board.set("frame", bytes(6 * MIB))
    assert bus.dropped() < 15


@pytest.mark.parametrize("awaiter", ["future", "dependent"])
def test_awaiting_a_result_too_large_to_copy_drops_no_result(bus, awaiter):
    other, large = finish(bus, bytes(3 * MIB)), finish(bus, bytes(30 * MIB))
    if awaiter == "future":
        assert len(bus.future(large).result(20)) == 30 * MIB
    else:
        bus.submit("next", after=[large])
        lease = bus.claim("w", ["next"])
        assert len(lease.task.inputs[large]) == 30 * MIB
        lease.complete()
    assert bus.dropped() == 0 and bus.result(other)


def test_a_dependent_takes_back_a_result_that_had_been_read(bus):
    parent = finish(bus, bytes(MIB))
    bus.result(parent)
    bus.submit("next", after=[parent])
    fill(bus.board)
    assert bus.result(parent) == bytes(MIB)


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("ending", ["done", "failed", "cancelled"])
def test_a_task_after_most_of_the_board_can_end(bus, early, ending):
    parents = [str(n) for n in range(30)]
    if early:
        bus.submit("sum", id="sum", after=parents)
    for parent in parents:
        finish(bus, bytes(MIB), id=parent)
    bus.submit("sum", id="sum", after=parents)
    lease = bus.claim("w", ["sum"])
    assert len(lease.task.inputs) == 30
    if ending == "cancelled":
        bus.cancel("sum")
    else:
        lease.complete(1) if ending == "done" else lease.fail("no", permanent=True)
    assert (bus.status("sum").state, bus.dropped()) == (ending, 0)
    figures = bus.board.stats(keys=bus.board.keys(bus._keys.blob_ + "*"))["keys"]
    assert len(figures) == 30 and all(each["ttl"] for each in figures.values())


@pytest.mark.parametrize("ending", ["done", "failed", "cancelled"])
def test_a_task_can_end_on_a_board_that_others_have_filled(board_name, ending):
    with Blackboard(board_name, size=8 * MIB, max_keys=512) as board:
        bus = TaskBus(board)
        task_id = bus.submit("k", bytes(2 * MIB), attempts=1)
        lease = bus.claim("w", ["k"])
        fill(board)
        if ending == "cancelled":
            bus.cancel(task_id)
        else:
            lease.complete(1) if ending == "done" else lease.fail(ValueError("é" * 9000))
        assert bus._store.results.find(task_id).state == ending


def test_a_worker_waits_while_awaited_results_hold_the_room(bus, working):
    parents, runs = [str(n) for n in range(40)], []
    reader = bus.submit("nobody's", after=parents)
    for parent in parents:
        finish(bus, bytes(MIB), id=parent)
    working({"big": lambda task: runs.append(task.id) or bytes(10 * MIB)}, concurrency=1)
    unwanted, task_id = bus.submit("big"), bus.submit("big")
    eventually(lambda: any("waits for room" in message for message in alerts(bus)))
    bus.cancel(unwanted)
    eventually(lambda: task_id in runs)
    assert (bus.status(task_id).state, bus.dropped()) == ("running", 0)
    bus.cancel(reader)
    assert (len(bus.result(task_id, timeout=20)), runs) == (10 * MIB, [unwanted, task_id])


def test_a_waiting_worker_makes_way_for_the_tasks_that_would_free_room(bus, working):
    for n in range(15):
        bus.submit("make", id=f"made{n}")
    ids = [bus.submit("use", after=[f"made{n}"]) for n in range(15)]
    handlers = {"make": lambda _: bytes(4 * MIB), "use": lambda t: len(*t.inputs.values())}
    working(handlers, concurrency=1)
    assert [bus.result(task_id, timeout=20) for task_id in ids] == [4 * MIB] * 15


def test_a_waiting_batch_makes_way_for_them_too(bus, working):
    @bus.task(batch=20)
    def make(items):
        return [bytes(4 * MIB)] * len(items)

    @bus.task
    def use():
        return len(*shoal.current_task().inputs.values())

    ids = [bus.submit("use", after=[bus.submit("make")]) for _ in range(20)]
    working([make, use], concurrency=1)
    assert [bus.result(task_id, timeout=20) for task_id in ids] == [4 * MIB] * 20


def test_a_result_that_a_future_awaits_is_never_dropped(bus):
    awaited, resume = bus.submit("k"), threading.Event()
    blocker = bus.future(bus.submit("block"))
    blocker.add_done_callback(lambda _: resume.wait(20))  # as if its process were paused
    future = bus.future(awaited)
    bus.claim("w", ["block"]).complete()
    eventually(blocker.done)
    bus.claim("w", ["k"]).complete(bytes(MIB))
    for _ in range(60):
        finish(bus, bytes(MIB))
    assert bus.dropped() and not future.done()
    resume.set()
    assert future.result(20) == bytes(MIB)


def test_forget_deletes_a_result_once_nothing_awaits_it(open_either):
    bus = TaskBus(open_either())
    alone, parent = finish(bus, bytes(5000)), finish(bus, bytes(5000))
    child = bus.submit("k", after=[parent])
    with pytest.raises(shoal.ShoalError, match="has not ended"):
        bus.forget(child)
    assert bus.forget(alone) and not bus.forget(alone) and bus.forget(parent)
    lease = bus.claim("w", ["k"])
    assert lease.task.inputs == {parent: bytes(5000)}
    lease.complete()
    assert [status.id for status in bus.tasks()] == [child]
    assert bus.board.keys(bus._keys.blob_ + "*") == []


def test_a_forgotten_task_does_not_come_back_from_the_journal(board, board_name, tmp_path):
    bus = TaskBus(board, journal=tmp_path / "journal.db")
    forgotten, kept = finish(bus, 1), finish(bus, 2)
    bus.forget(forgotten)
    Blackboard.remove(board_name)
    with Blackboard(board_name) as rebooted:
        assert [s.id for s in TaskBus(rebooted, journal=bus.journal).tasks()] == [kept]


def test_a_task_whose_payload_or_input_has_been_deleted_fails_and_says_so(bus):
    parent = finish(bus, bytes(5000))
    child, orphan = bus.submit("k", after=[parent]), bus.submit("k", bytes(5000))
    for task_id in parent, orphan:
        bus.board.delete(bus._keys.blob_ + task_id)
    assert bus.claim("w", ["k"]) is None
    for task_id, what in (child, f"the result of {parent}"), (orphan, "its payload"):
        with pytest.raises(TaskFailed, match=f"{what} was dropped or deleted"):
            bus.result(task_id, timeout=1)
    with pytest.raises(shoal.ShoalError, match="submit it again"):
        bus.retry(orphan)


def test_a_failure_keeps_its_type_and_traceback_down_a_chain(open_either):
    def look_up(task):
        worker.stop()
        return {}["missing"]

    bus = TaskBus(open_either())
    first = bus.submit("k", attempts=1)
    second = bus.submit("k", after=[first])
    worker = Worker(bus, {"k": look_up})
    worker.run()
    for task_id in first, second:
        with pytest.raises(TaskFailed) as failure:
            bus.result(task_id, timeout=20)
        assert failure.value.exception == describe_task(bus, task_id)["exception"] == "KeyError"
        assert "in look_up" in failure.value.traceback in str(failure.value.__cause__)


@pytest.mark.parametrize("seconds", [math.nan, math.inf, -1, "soon", None])
def test_a_bad_postponement_is_refused_and_keeps_the_lease(bus, seconds):
    bus.submit("k")
    lease = bus.claim("w", ["k"])
    with pytest.raises(ValueError, match="seconds"):
        lease.postpone(seconds)
    lease.complete()


def test_a_wait_of_nan_is_refused(bus):
    with pytest.raises(ValueError, match="nan"):
        bus.result(bus.submit("k"), timeout=math.nan)
    with pytest.raises(ValueError, match="nan"):
        bus.claim("w", ["other"], timeout=math.nan)


@pytest.mark.parametrize("order", ["odd last", "swapped pairs", "shuffled"])
def test_a_chain_in_any_order_reads_each_task_a_few_times(bus, monkeypatch, order):
    links, reads = list(range(1, 1001)), []
    if order == "shuffled":
        random.Random(0).shuffle(links)
    else:
        links.sort(key=(lambda n: n % 2) if order == "odd last" else (lambda n: n ^ 1))
    unpack = shoal.tasks.record.TaskRecord
    monkeypatch.setattr("shoal.tasks._cycles.TaskRecord", lambda *a: reads.append(1) or unpack(*a))
    for n in links:
        bus.submit("k", id=str(n), after=[str(n - 1)])
    assert len(reads) < 8 * len(links)
    with pytest.raises(ValueError, match="cycle: 0 after 1000 after 999"):
        bus.submit("k", id="0", after=["1000"])

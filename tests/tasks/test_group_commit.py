"""Submitters of journalled tasks share syncs, and still return only once theirs is on disk."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from shoal import TaskBus
from shoal.errors import BusFull
from shoal.tasks._group_commit import POSTS_HELD
from shoal.tasks._journal import Journal
from tests.support import eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def bus(board, tmp_path):
    return TaskBus(board, journal=tmp_path / "journal.db")


def on_disk(bus):
    with closing(Journal(bus.journal, bus.name)) as journal, journal.locked():
        return {record.id for record in journal.unfinished()}


def posted(bus):
    """How many posts have had no receipt."""
    return len(bus.board.history(bus._keys.posted, bus.board[bus._keys.receipts][1]))


@pytest.fixture
def slow_disk(monkeypatch):
    """This process's syncs wait for `free`. `groups` has the ids that each was to write."""

    class Disk:
        def __init__(self):
            self.free, self.groups, self.error = threading.Event(), [], None

    def write(journal, records):
        if os.getpid() == pid:
            disk.groups.append({record.id for record in records})
            assert disk.free.wait(20)
            if disk.error:
                raise disk.error
        return original(journal, records)

    disk, pid, original = Disk(), os.getpid(), Journal.write
    monkeypatch.setattr(Journal, "write", write)
    monkeypatch.setattr("shoal.tasks._group_commit.STALE_SECONDS", 30.0)
    yield disk
    disk.free.set()


def behind_a_sync(bus, disk, threads, calls):
    """Start one submit, and then the calls while it waits for the disk."""
    first = threads.submit(bus.submit, "k", id="first")
    eventually(lambda: disk.groups)
    futures = [threads.submit(call) for call in calls]
    eventually(lambda: posted(bus) == 1 + len(calls))
    return [first, *futures]


def test_those_who_wait_for_one_sync_share_the_next(bus, slow_disk):
    names = ["a", "b", "c", "c", "first"]
    with ThreadPoolExecutor(8) as threads:
        calls = [lambda name=name: bus.submit("k", id=name) for name in names]
        futures = behind_a_sync(bus, slow_disk, threads, calls)
        assert not any(future.done() for future in futures)
        assert bus.claim("w", ["k"]) is None
        slow_disk.free.set()
    assert [future.result() for future in futures] == ["first", *names]
    assert slow_disk.groups == [{"first"}, {"a", "b", "c"}]
    assert on_disk(bus) == {"first", "a", "b", "c"}
    assert posted(bus) == 0


def test_a_failed_sync_acknowledges_nobody(bus, slow_disk):
    with ThreadPoolExecutor(8) as threads:
        futures = behind_a_sync(bus, slow_disk, threads, [lambda: bus.submit("k")] * 4)
        slow_disk.error = OSError("No space left on device")
        slow_disk.free.set()
    assert [future.exception() for future in futures] == [slow_disk.error] * 5
    assert not on_disk(bus) and bus.claim("w", ["k"]) is None


def test_one_submitters_limit_refuses_only_its_own_task(bus, slow_disk):
    strict = TaskBus(bus.board, max_tasks=1)
    with ThreadPoolExecutor(8) as threads:
        calls = [lambda: strict.submit("k"), lambda: bus.submit("k", id="a")]
        _, refused, accepted = behind_a_sync(bus, slow_disk, threads, calls)
        slow_disk.free.set()
    assert isinstance(refused.exception(), BusFull) and accepted.result() == "a"
    assert on_disk(bus) == {"first", "a"}


@pytest.mark.parametrize("dies", ["before the sync", "after the sync"])
def test_another_process_takes_over_from_a_killed_leader(bus, forked, dies):
    def lead():
        def write(journal, records):
            bus.board.set("leading", True)
            eventually(lambda: posted(bus) == 2)
            if dies == "after the sync":
                original(journal, records)
            os.kill(os.getpid(), signal.SIGKILL)

        original, Journal.write = Journal.write, write
        bus.submit("k", id="unacknowledged")

    forked(lead)
    bus.board.wait("leading", timeout=20)
    bus.submit("k", id="mine")
    assert "mine" in on_disk(bus)
    on_board = [status.id for status in bus.tasks()]
    assert set(on_board) <= on_disk(bus) and bus._store.head()[2] == len(on_board)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_leader_that_never_reaches_the_lock_holds_up_nobody_for_long(bus, forked, number):
    def lead():
        def locked(journal):
            bus.board.set("leading", True)
            os.kill(os.getpid(), number)

        Journal.locked = locked
        bus.submit("k", id="theirs")

    forked(lead)
    bus.board.wait("leading", timeout=20)
    bus.submit("k", id="mine")
    assert "mine" in on_disk(bus)


def test_the_post_of_a_submitter_that_died_long_ago_is_not_accepted(bus, forked, monkeypatch):
    def die():
        Journal.locked = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        bus.submit("k", id="abandoned")

    forked(die).join()
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)
    bus.submit("k", id="mine")
    assert on_disk(bus) == {status.id for status in bus.tasks()} == {"mine"}


def test_a_receipt_copied_from_another_board_vouches_for_no_task(bus):
    bus.board.set(bus._keys.receipts, [1, 500])
    task_id = bus.submit("k")
    assert on_disk(bus) == {task_id}


def test_more_submitters_than_the_board_holds_posts_are_each_accepted_once(bus, slow_disk):
    count = POSTS_HELD + 5
    with ThreadPoolExecutor(count + 1) as threads:
        futures = [threads.submit(bus.submit, "k")]
        eventually(lambda: slow_disk.groups)
        before = bus.board.version(bus._keys.posted)
        futures += [threads.submit(bus.submit, "k") for _ in range(count)]
        eventually(lambda: bus.board.version(bus._keys.posted) == before + count)
        slow_disk.free.set()
    assert on_disk(bus) == {future.result() for future in futures}
    assert bus._store.head()[2] == count + 1


def test_each_of_many_processes_finds_its_task_on_disk_and_no_task_is_doubled(bus, forked):
    def submit():
        for _ in range(15):
            task_id = bus.submit("k")
            with bus._store.journal() as journal:
                assert journal.find(task_id)

    children = [forked(submit) for _ in range(4)]
    eventually(lambda: [child.exitcode for child in children] == [0] * 4)
    assert len(on_disk(bus)) == bus._store.head()[2] == 60

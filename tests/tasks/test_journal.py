import errno
import fcntl
import os
import resource
import signal
import sqlite3
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from shoal import Blackboard, BoardFull, LeaseLost, ShoalError, TaskBus, TaskFailed
from shoal.storage import DamagedFile
from shoal.tasks._journal import Journal
from shoal.tasks._redo_log import BLOCK, FULL_SIZE, LARGEST_DATA
from shoal.tasks.fleet.monitor import BusMonitor
from shoald.doctor._requirements import check_databases
from tests.support import eventually
from tests.tasks.test_bus import claim, drain, forgotten


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "journal.db"


@pytest.fixture
def bus(board, path):
    return TaskBus(board, journal=path)


@pytest.fixture
def reboot(board_name, path):
    with ExitStack() as stack:

        def reboot():
            Blackboard.remove(board_name)
            return TaskBus(stack.enter_context(Blackboard(board_name)), journal=path)

        yield reboot


def test_every_state_outlives_a_reboot(bus, reboot):
    large = "x" * 5000
    for task_id in "done", "failed", "running", "cancelled":
        bus.submit("k", large, id=task_id, attempts=1)
    claim(bus).complete(large + "!")
    claim(bus).fail("why")
    claim(bus)
    bus.cancel("cancelled")
    bus.submit("child", id="child", after=["done"])
    bus.submit("k", id="volatile", durable=False)
    bus = reboot()
    bus.submit("k", "again", id="done")
    assert bus.result("done") == large + "!"
    with pytest.raises(TaskFailed, match="why"):
        bus.result("failed")
    assert bus.status("cancelled").state == "cancelled"
    assert forgotten(bus, "volatile")
    assert claim(bus, kind="child").task.inputs == {"done": large + "!"}
    bus.retry("failed")
    assert drain(reboot()) == [large, large]


def test_a_handle_made_before_the_journal_was_named_uses_it(board, path, reboot):
    plain = TaskBus(board)
    TaskBus(board, journal=path)
    plain.submit_many([("k", n) for n in range(200)])
    assert plain.journal == path
    assert drain(reboot()) == list(range(200))


def test_tasks_keep_their_order_through_reboots_whatever_the_clock_shows(bus, reboot, monkeypatch):
    now = time.time()
    for n in range(4):
        bus.submit("k", n, group="g")
        monkeypatch.setattr(time, "time", lambda n=n: now - 3600 * (n + 1))
        if n % 2:
            bus = reboot()
    monkeypatch.undo()
    assert drain(bus) == [0, 1, 2, 3]


def test_opening_again_repeats_nothing(bus, path):
    bus.submit_many([("k", 1), ("k", 2)])
    lease = claim(bus)
    assert drain(TaskBus(bus.board, journal=path)) == [2]
    lease.complete()


def test_an_expired_result_stays_in_the_journal_only_for_its_dependents(board, path, reboot):
    bus = TaskBus(board, journal=path, keep=0.05)
    bus.submit_many([{"kind": "k", "id": "a", "payload": 1}, {"kind": "j", "after": ["a"]}])
    clock = bus.submit("k")
    drain(bus)
    eventually(lambda: forgotten(bus, clock))
    TaskBus(board).submit("prunes")
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT id FROM tasks WHERE expires").fetchall() == [("a",)]
    assert claim(reboot(), kind="j").task.inputs == {"a": 1}


def test_what_was_refused_is_not_in_the_journal(board, path, reboot):
    bus = TaskBus(board, journal=path, max_tasks=1)
    bus.submit("k", 1)
    with pytest.raises(BoardFull):
        bus.submit("k", 2)
    assert drain(reboot()) == [1]


@pytest.mark.parametrize("size", [1, 3 * BLOCK, LARGEST_DATA])
def test_a_result_whose_lease_lapses_during_the_sync_is_taken_back(bus, reboot, monkeypatch, size):
    task_id = bus.submit("k")
    lease, write = claim(bus), Journal.write

    def lapse_and_write(journal, tickets):
        bus.board.delete(bus._keys.lease_ + task_id)
        return write(journal, tickets)

    with monkeypatch.context() as patch, pytest.raises(LeaseLost):
        patch.setattr(Journal, "write", lapse_and_write)
        lease.complete("x" * size)
    assert reboot().status(task_id).state == "ready"


@pytest.mark.parametrize("step", ["submit", "complete"])
def test_a_kill_between_journal_and_board_leaves_one_result(bus, path, reboot, forked, step):
    def die_after_the_sync():
        write = Journal.write
        Journal.write = lambda *args: (write(*args), os.kill(os.getpid(), signal.SIGKILL))
        bus.submit("k", id="t") if step == "submit" else claim(bus).complete("never seen")

    if step == "complete":
        bus.submit("k", id="t")
    forked(die_after_the_sync).join()
    claim(TaskBus(bus.board, journal=path)).complete("seen")
    assert reboot().result("t") == "seen"


def test_tasks_of_every_size_keep_their_order_while_the_log_is_used_again(bus, path, reboot):
    payloads = ["x" * size for size in (1, 2000, 15 * BLOCK, 14 * BLOCK)] * 10
    payloads += ["y" * LARGEST_DATA, "z"]
    for payload in payloads:
        bus.submit("k", payload)
    assert os.path.getsize(f"{path}-log") <= FULL_SIZE + LARGEST_DATA + BLOCK
    assert drain(reboot()) == payloads


def test_a_power_cut_may_set_the_lock_file_back_and_tear_the_last_write(bus, path, reboot):
    bus.submit("k", 1)
    lock = path.with_name("journal.db.lock")
    stale = lock.read_bytes()
    bus.submit("k", 2), bus.submit("k", "torn" * BLOCK)
    lock.write_bytes(stale)
    with open(f"{path}-log", "r+b") as log:
        os.pwrite(log.fileno(), bytes(BLOCK), 3 * BLOCK)
    reboot().submit("k", 3)
    assert drain(reboot()) == [1, 2, 3]


@pytest.mark.parametrize("where", [0, 20])
def test_damage_before_the_end_of_the_log_is_not_taken_for_its_end(bus, path, reboot, where):
    bus.submit("k"), bus.submit("k")
    with open(f"{path}-log", "r+b") as log:
        os.pwrite(log.fileno(), b"damage", where)
    with pytest.raises(DamagedFile, match=r"journal\.db-log is damaged"):
        reboot()


@pytest.mark.parametrize("step", ["write", "checkpoint"])
def test_a_kill_before_the_lock_file_is_written_loses_no_later_task(bus, reboot, forked, step):
    def die():
        def publish(journal, position):
            if any(position):
                os.kill(os.getpid(), signal.SIGKILL)
            original(journal, position)

        if step == "write":
            bus.submit("k", 2)  # which connects
        original, Journal._publish = Journal._publish, publish
        bus.submit("k", "unacknowledged")

    def die_when_told():
        bus.board.wait("go", timeout=20)
        die()

    child = forked(die_when_told)
    bus.submit("k", 1)  # after the fork, so that this process stays connected
    bus.board.set("go", None)
    child.join()
    assert child.exitcode == -signal.SIGKILL
    bus.submit("k", 3)
    acknowledged = [each for each in drain(reboot()) if each != "unacknowledged"]
    assert acknowledged == ([1, 2, 3] if step == "write" else [1, 3])


def test_a_checkpoint_that_a_kill_left_unsynced_is_not_built_on(bus, path):
    """The salt that a process finds may be in the page cache alone, so it commits its own."""

    def salt():
        with closing(sqlite3.connect(path)) as db:
            return db.execute("SELECT salt FROM log").fetchone()

    found = salt()
    path.with_name("journal.db.lock").write_bytes(bytes(16))
    bus.submit("k")
    assert salt() != found


def test_a_journal_that_was_moved_without_its_log_is_refused(bus, path, reboot):
    bus.submit("k", 1)
    log, elsewhere = path.with_name("journal.db-log"), path.with_name("elsewhere")
    log.rename(elsewhere)
    for _ in range(2):
        with pytest.raises(DamagedFile, match=r"journal\.db-log is missing"):
            reboot()
    elsewhere.rename(log)
    reboot().submit("k", 2)
    log.write_bytes(b"")  # as the message offers
    assert drain(reboot()) == [1]


def test_the_doctor_finds_a_log_that_is_damaged_or_missing(bus, path):
    def verdict():
        (finding,) = check_databases(SimpleNamespace(state_dir=path.parent))
        return finding.detail

    bus.submit("k"), bus.submit("k")
    assert verdict() == "none in the state directory is damaged"
    with open(f"{path}-log", "r+b") as log:
        log.write(b"damage")
    assert verdict() == f"{path}-log is damaged (at byte 0)"
    os.remove(f"{path}-log")
    assert verdict() == f"{path}-log is missing"


def test_a_log_that_loses_its_end_while_in_use_is_damaged(bus, path):
    bus.submit("k"), bus.submit("k")
    os.truncate(f"{path}-log", BLOCK)
    with pytest.raises(DamagedFile, match=r"journal\.db-log is damaged"):
        bus.submit("k", "x" * LARGEST_DATA)
    assert bus._keys.damaged in bus.board


def test_a_replacement_that_a_full_disk_cuts_short_is_finished(bus, path, reboot, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    bus.submit("k", 1), bus.submit("k", "x" * 5000)
    with monkeypatch.context() as patch, pytest.raises(ShoalError, match="No space"):
        patch.setattr(Journal, "write", refuse)
        BusMonitor(bus).replace_journal(path)
    TaskBus(bus.board, journal=path)
    assert drain(reboot()) == [1, "x" * 5000]


def test_a_journal_from_before_the_log_opens_whole(bus, path, reboot):
    bus.submit("k", 1), bus.submit("k", 2)
    reboot()
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA user_version").fetchone()[0] > 2
        db.executescript(
            "DROP TABLE log; ALTER TABLE tasks DROP COLUMN is_read; PRAGMA user_version = 2"
        )
    os.remove(f"{path}-log")
    reboot().submit("k", 3)
    assert drain(reboot()) == [1, 2, 3]


def test_the_side_files_are_as_private_as_the_database(board, path):
    path.parent.mkdir()
    path.touch(0o600)
    TaskBus(board, journal=path).submit("k")
    assert {os.stat(f"{path}-{side}").st_mode & 0o777 for side in ("log", "read")} == {0o600}


def test_the_marks_of_reads_never_stop_the_journal(bus, path, reboot):
    bus.submit("k", 1)
    marks = path.with_name("journal.db-read")
    marks.write_bytes(b'7\n["bus", [], {}]\n\0\xff')
    reboot().submit("k", 2)
    marks.unlink()
    marks.mkdir()  # which cannot be opened, like another user's file
    assert drain(reboot()) == [1, 2]


def test_the_folders_of_a_new_journal_are_synced_where_that_can_be_done(board, path, monkeypatch):
    def fsync(descriptor):
        synced.add(os.readlink(f"/proc/self/fd/{descriptor}"))
        raise OSError(errno.EINVAL, "Invalid argument")

    synced = set()
    monkeypatch.setattr(os, "fsync", fsync)
    TaskBus(board, journal=path).submit("k")
    assert {str(path.parent), str(path.parent.parent)} <= synced


def test_a_disk_with_no_room_for_the_lock_file_is_named(bus, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", refuse)
    with pytest.raises(ShoalError, match=r"cannot use the journal .*No space"):
        bus.submit("k")


def test_submit_returns_only_after_a_synchronous_write(bus, monkeypatch):
    def pwrite(descriptor, data, offset):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DSYNC:
            synced.append(bytes(data))
        return original(descriptor, data, offset)

    synced, original = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", pwrite)
    assert bus.submit("k").encode() in synced[-1]


def test_a_file_system_with_no_direct_io_will_do(board, path, reboot, monkeypatch):
    def refuse_direct(name, flags, *mode, **options):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return original(name, flags, *mode, **options)

    original = os.open
    monkeypatch.setattr(os, "open", refuse_direct)
    TaskBus(board, journal=path).submit("k", 1)
    assert drain(reboot()) == [1]


def test_results_that_were_read_still_give_way_after_a_reboot(board_name, path):
    def boot(size):
        return TaskBus(Blackboard(board_name, size=size), journal=path)

    result = bytes(1 << 20)
    with (bus := boot("64MiB")).board:
        ids = bus.submit_many([("k", n) for n in range(20)])
        for _ in ids:
            claim(bus).complete(result)
        for task_id in ids[2:]:
            bus.result(task_id)
    Blackboard.remove(board_name)
    with (bus := boot("16MiB")).board:  # the newest would fill it
        bus.board.set("weights", bytes(6 << 20))
        assert [bus.result(task_id, 0) for task_id in ids[:2]] == [result] * 2
        assert bus.dropped() == 0 and not bus.board.history(bus._keys.alerts)


def test_reading_a_failure_does_not_mark_the_result_of_its_retry(bus, reboot):
    task_id = bus.submit("k", attempts=1)
    claim(bus).fail("why")
    with pytest.raises(TaskFailed):
        bus.result(task_id)
    bus.retry(task_id)
    claim(bus).complete(1)
    assert bus._keys.read_ + task_id not in reboot().board


def test_a_full_disk_refuses_the_task_and_spoils_nothing(bus, reboot, forked):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        with pytest.raises(ShoalError, match="cannot use the journal"):
            bus.submit("k", "x" * 500_000)

    bus.submit("k", 1)
    child = forked(fill)
    child.join()
    assert child.exitcode == 0
    bus.submit("k", 2)
    assert len(bus.tasks()) == 2
    assert drain(reboot()) == [1, 2]


@pytest.mark.parametrize("fate", ["lapsed", "late"])
def test_a_task_that_a_full_disk_keeps_from_ending_holds_up_no_other(bus, monkeypatch, fate):
    def refuse(*_):
        raise OSError("No space left on device")

    doomed = bus.submit("k", attempts=1, deadline=time.time() + 0.3 if fate == "late" else None)
    bus.claim("w", ["k" if fate == "lapsed" else "other"], lease=0.3)
    ends = time.time() + 0.3
    eventually(lambda: time.time() > ends)
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "write", refuse)
        bus.submit("k", "page", durable=False, delay=0.1)
        assert bus.claim("w", ["k"], lease=0.05, timeout=20).task.payload == "page"
        assert bus.claim("w", ["k"], timeout=20).task.attempt == 2
    eventually(lambda: bus.status(doomed).state == "failed")


def test_a_worker_left_on_the_old_board_cannot_overwrite_a_result(bus, reboot):
    task_id = bus.submit("k")
    ghost = claim(bus)
    claim(reboot()).complete("new")
    with pytest.raises(ShoalError, match="newer board"):
        ghost.complete("old")
    assert reboot().result(task_id) == "new"


def test_a_bench_outlives_a_reboot(bus, reboot):
    bus.submit_many([("k", n) for n in range(6)])
    for _ in range(5):
        claim(bus).reject()
    assert reboot().claim("w", ["k"]) is None


def test_a_second_journal_is_refused_while_the_first_has_work(bus, tmp_path):
    bus.submit("k")
    with pytest.raises(ShoalError, match="unfinished tasks"):
        TaskBus(bus.board, journal=tmp_path / "other.db")


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("CREATE TABLE mine (x)", "some other database"),
        ("PRAGMA user_version = 99", "format 99"),
        (None, "not a database"),
    ],
)
def test_a_file_that_is_not_a_journal_is_refused_and_left_alone(board, tmp_path, script, why):
    path = tmp_path / "file.db"
    if script:
        with closing(sqlite3.connect(path)) as db:
            db.executescript(script)
    else:
        path.write_text("notes\n" * 100)
    before = path.read_bytes()
    with pytest.raises(ShoalError, match=why):
        TaskBus(board, journal=path)
    assert path.read_bytes() == before
    assert TaskBus(board).journal is None

"""Views stay as they were, memory comes back, and running out of it changes nothing."""

import os
import random
import signal
from contextlib import contextmanager

import numpy as np
import pytest

from shoal import Blackboard, BoardFull, Conflict
from tests.board.processes import finish, kill, output_of, python, unshare
from tests.support import eventually

MIB = 1 << 20


@pytest.fixture
def small(board_name):
    with Blackboard(board_name, size=8 * MIB) as board:
        yield board


def free(board):
    return board.stats()["memory"]["free"]


def address(array):
    return array.__array_interface__["data"][0]


def in_a_tmpfs_of(size, code):
    mount = f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"'
    return output_of(python(code, prefix=[*unshare("--mount"), "sh", "-c", mount, "sh"]))


def test_the_defaults_work_in_a_containers_64_mb():
    said = in_a_tmpfs_of("64m", """
        from shoal import Conflict, Blackboard, BoardFull
        board = Blackboard("b")
        for n in range(50_000):
            board.set(f"key.{n}", n)
        board.set("frame", old := b"1" * 6_000_000)
        try:
            board.set("frame", bytes(100 << 20))
        except BoardFull as error:
            print(error)
        assert board.get("frame") == old and board.check() == []
    """)  # fmt: skip
    assert said.startswith('"frame" needs 100 MiB, but /dev/shm has ')


def test_a_tmpfs_that_fills_later_refuses_every_kind_of_growth():
    said = in_a_tmpfs_of("8m", """
        import contextlib
        from shoal import Conflict, Blackboard, BoardFull
        board = Blackboard("b")
        board.set("kept", 1)
        board.declare("long", history=60_000)
        with contextlib.suppress(OSError), open("/dev/shm/filler", "wb", 0) as filler:
            while True:
                filler.write(bytes(4096))
        for grow in (
            lambda: [board.set(f"key.{n}", n) for n in range(100)],
            lambda: board.set("kept", bytes(2 << 20)),
            lambda: board.loan("kept", 1 << 20).__enter__(),
            lambda: Blackboard("another"),
            lambda: Blackboard("another", preallocate=True),
        ):
            try:
                grow()
            except BoardFull as error:
                print("0 bytes free" in str(error))
        assert board.set("kept", board.get("kept") + 1) == 2
        assert board.get("absent") is None and board.check() == []
        assert Blackboard.names() == ["b"]
    """)  # fmt: skip
    assert said.split() == ["True"] * 5


def test_a_full_board_names_who_holds_its_memory(small):
    small.set("frame", np.zeros(3 * MIB, "uint8"))
    view = small.get("frame")
    small.delete("frame")
    with pytest.raises(BoardFull, match=rf"needs 3 MiB.* held by views in pid {os.getpid()}\)"):
        small.set("frame", view)
    del view
    small.set("frame", np.zeros(3 * MIB, "uint8"))


def test_deleted_and_expired_keys_make_room_for_others(board_name):
    with Blackboard(board_name, max_keys=3) as board:
        board.set("a", 1), board.set("b", 1), board.set("c", 1)
        with pytest.raises(BoardFull, match="the board holds 3"):
            board.set("d", 1)
        board.delete("a")
        board.set("b", 1, ttl=0.001)
        eventually(lambda: "b" not in board)
        board.set("d", 1), board.set("e", 1)
        assert board.keys() == ["c", "d", "e"]


def test_after_long_churn_the_largest_value_fits_again(small):
    largest, chance = free(small) - 256, random.Random(1)
    small.declare("key.1*", history=4)
    for _ in range(30_000):
        small.set(f"key.{chance.randrange(200)}", bytes(int(40_000 ** chance.random())))
    for key in small.keys():
        small.delete(key)
    small.set("all", bytes(largest))
    assert small.check() == []


def test_arrays_cross_without_a_copy(small):
    with small.loan("frame", 3 * MIB, "uint8") as out:  # There is no room for a second one.
        out[:] = 7
    assert address(small.get("frame")) == address(small.get("frame"))
    assert not out.flags.writeable
    small.set("nested", {"frames": [np.ones(5000)]})
    first, second = (small.get("nested")["frames"][0] for _ in range(2))
    assert address(first) == address(second)
    with pytest.raises(ValueError, match="WRITEABLE"):
        first.flags.writeable = True


def test_a_slice_keeps_its_bytes_and_its_space_until_it_is_dropped(small):
    empty = free(small)
    with Blackboard(small.name) as other:
        other.set("frame", np.full(MIB, 1, "uint8"))
        corner = other.get("frame")[-10:]
    for shade in range(2, 30):
        small.set("frame", np.full(MIB, shade, "uint8"))
    small.delete("frame")
    assert corner.tolist() == [1] * 10
    assert free(small) < empty - MIB
    del corner
    assert free(small) == empty


def test_a_view_outlives_its_board(board_name):
    with Blackboard(board_name) as board:
        board.set("frame", np.arange(10_000))
        view = board.get("frame")
    del board
    Blackboard.remove(board_name)
    assert view.sum() == sum(range(10_000))


def test_a_forked_child_keeps_a_view_that_its_parent_has_dropped(small, fork):
    small.set("frame", np.full(MIB, 1, "uint8"))
    views = [small.get("frame")]

    def look_later():
        small.wait("overwritten")
        assert (views[0] == 1).all()

    child = fork(look_later)
    views.clear()
    for shade in range(2, 12):
        small.set("frame", np.full(MIB, shade, "uint8"))
    small.set("overwritten", True)
    finish(child)


def test_a_child_with_no_slot_keeps_its_views_and_not_its_parents_locks(board_name, holder, fork):
    @contextmanager
    def fork_with_a_view():
        view = board.get("frame")
        with board.write_lock("map"):
            if os.fork() == 0:
                os.close(tell), os.read(go, 1)
                os.write(report, bytes([view.max()]))
                os._exit(0)
            yield

    with Blackboard(board_name, size=2 * MIB) as board:
        board.set("frame", np.full(100_000, 1, "uint8"))
        crowd = [holder(lambda: board.read_lock("key")) for _ in range(30)]  # of 32 slots
        (go, tell), (verdict, report) = os.pipe(), os.pipe()
        with open(tell, "wb"):
            os.kill(holder(fork_with_a_view).pid, signal.SIGKILL)
            with board.write_lock("map", timeout=5) as lock:
                assert lock.recovered
            kill(crowd[0])
            for shade in range(2, 32):
                finish(fork(board.set, "frame", np.full(100_000, shade, "uint8")))
    assert os.read(verdict, 1) == b"\x01"


def test_a_killed_borrowers_memory_returns(small, holder):
    child = holder(lambda: small.loan("frame", 4 * MIB, "uint8"))
    with pytest.raises(BoardFull):
        small.set("mine", bytes(4 * MIB))
    kill(child)
    small.set("mine", bytes(4 * MIB))
    assert "frame" not in small


def test_views_become_copies_when_pins_run_out(board):
    views = []
    for n in range(700):
        board.set("row", np.full(1000, n))
        views.append(board.get("row"))
    with board.loan("row", 1000, "int64") as out:
        out[:] = 700
    views.append(board.get("row"))
    assert [set(view.tolist()) for view in views] == [{n} for n in range(701)]
    assert board.check() == []


def test_a_transaction_does_not_wait_for_itself_on_an_entry_that_changed_keys(board_name):
    with Blackboard(board_name, size="1MiB", max_keys=2, timeout=0.2) as board:
        for n in range(32):  # Keys are latched in the order of their hashes, so try many.
            board.set(f"old{n}", 1)
            with pytest.raises(Conflict), board.transaction() as tx:
                tx.get(f"old{n}")
                board.delete(f"old{n}")
                for key in f"other{n}", f"new{n}":
                    board.set(key, 1)
                board.delete(f"other{n}")
                tx.set(f"new{n}", 2)
            board.delete(f"new{n}")


def test_a_streams_memory_returns_as_its_readers_pass(board):
    stream = board.stream("s", depth=4, readers=["r"])
    with stream.reader("r") as reader:
        before = board.stats()["memory"]["used"]
        items = [np.arange((4 << 20) + extra).astype("uint8")[1:] for extra in (0, 1, 70)]
        for item in items:
            stream.put(item)
        for left, item in zip((3, 2, 1), items, strict=True):
            assert np.array_equal(reader.get(), item)
            assert round((board.stats()["memory"]["used"] - before) / (4 << 20)) == left
        assert reader.batch(0) == []
        assert board.stats()["memory"]["used"] == before


def test_a_streams_items_do_not_overrun_a_watch(board):
    stream = board.stream("s", readers=["r"])
    with stream.reader("r") as reader, board.watch("*") as changes:
        for number in range(100_000):
            stream.put(number)
            assert reader.get() == number
        board.set("news", 1)
        assert "news" in [change.key for change in changes.batch()]
        assert changes.overruns == 0


def test_a_nearly_full_board_reuses_old_entries_before_those_that_a_watcher_needs(board_name):
    with Blackboard(board_name, max_keys=8192) as board, board.watch("job.*") as watch:
        for n in range(7000):
            board.set(f"kept.{n}", n)
        for n in range(5000):
            board.set(f"job.{n}", n)
            board.delete(f"job.{n}")
            if n % 400 == 0:
                watch.batch(0)
        assert (watch.overruns, board.check()) == (0, [])

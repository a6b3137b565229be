"""shoal.Executor, as a user of ProcessPoolExecutor meets it."""

import asyncio
import concurrent.futures as futures
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import weakref
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

import numpy as np
import psutil
import pytest

from shoal import BoardFull, Executor
from tests.support import eventually

state = None


class Custom(Exception):
    pass


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def fail(error):
    raise error


def remember(value):
    global state
    state = value


def recall():
    return state


def die_unless_exists(path):
    if not path.exists():
        path.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


def scale_in_place(array):
    array *= 2
    remember(array)
    return array


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def pool():
    with Executor(2) as pool:
        yield pool


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_every_start_method_runs_the_initializer_and_carries_arrays(method):
    with Executor(1, multiprocessing.get_context(method), os.chdir, ("/",)) as pool:
        assert pool.submit(os.getcwd).result(30) == "/"
        assert pool.submit(np.negative, np.ones(100_000)).result(30).sum() == -100_000


def test_results_come_in_order_past_the_limit_of_calls_on_the_board(pool):
    assert list(pool.map(abs, range(0, -6000, -1))) == list(range(6000))
    assert list(pool.map(pow, range(10), [2] * 7, chunksize=3)) == [n * n for n in range(7)]
    endless = pool.map(abs, iter(int, 1), buffersize=2)
    assert next(endless) == 0
    assert pool.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}


@pytest.mark.parametrize("error", [Custom("why", 2), SystemExit(3), KeyboardInterrupt()])
def test_the_original_exception_comes_with_its_remote_traceback(pool, error):
    raised = pool.submit(fail, error).exception(20)
    assert (type(raised), raised.args) == (type(error), error.args)
    assert "in fail\n    raise error" in str(raised.__cause__)


def test_what_cannot_be_pickled_or_unpickled_fails_only_its_call(pool):
    assert "pickle" in str(pool.submit(lambda: 1).exception(20))
    assert "pickle" in str(pool.submit(open, os.devnull).exception(20))
    for future in pool.submit(id, Unloadable()), pool.submit(Unloadable):
        with pytest.raises(BrokenProcessPool, match=r"cannot be unpickled \(ValueError") as raised:
            future.result(20)
        assert "not a number" in str(raised.value.__cause__)
    assert pool.submit(abs, -1).result(20) == 1


def test_arrays_are_writable_and_nobody_elses():
    with Executor(1) as pool:
        array = np.asfortranarray(np.arange(1_000_000.0).reshape(1000, 1000))
        doubled = pool.submit(scale_in_place, array).result(20)
        assert np.array_equal(doubled, 2 * array) and doubled.flags.writeable
        pool.submit(remember, array).result(20)
        list(pool.map(np.sum, [np.zeros(1_000_000)] * 5))
        assert np.array_equal(pool.submit(recall).result(20), array)


def sum_then_write(array, index):
    total = array.sum()
    if index is not None:
        array[index] = -1
    return total


def test_what_one_call_writes_to_its_array_never_shows_in_the_next():
    with Executor(1) as pool:
        for n, index in enumerate([None] * 3 + [0, -1, 1 << 18, None, None] * 4):
            array = np.full(1 << 19, n)
            assert pool.submit(sum_then_write, array, index).result(20) == n << 19


def test_a_result_is_mapped_and_outlives_the_executor_without_keeping_the_rest(monkeypatch):
    monkeypatch.setattr("shoal.executor._pool.MOST_MAPPED_BYTES", 1 << 20)
    with Executor(1) as pool:
        board = pool._pool._board
        file = os.dup(board._fd)
        mapped, copied = (pool.submit(np.full, 1 << 18, n).result(20) for n in (7, 8))
        assert pool.submit(len, np.zeros(40 << 20, "uint8")).result(20) == 40 << 20
        eventually(lambda: 2 << 20 <= board.stats()["memory"]["pinned"] < 3 << 20)
    with open(file):
        assert os.fstat(file).st_blocks * 512 < 20 << 20
    mapped[0] = copied[0] = 0
    assert (mapped.sum(), copied.sum()) == (7 * (mapped.size - 1), 8 * (mapped.size - 1))


def test_results_kept_from_many_executors_keep_few_files_open(monkeypatch):
    monkeypatch.setattr("shoal.executor._pool.MOST_BOARDS_KEPT", 2)

    def open_files():
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    results, files = [], []
    for n in range(5):
        with Executor(1, multiprocessing.get_context("fork")) as pool:
            results.append(pool.submit(np.full, 1 << 15, n).result(20))
        del pool
        files.append(open_files())
    eventually(lambda: open_files() <= files[1])  # the last pool's thread may still be ending
    assert [set(each) for each in results] == [{n} for n in range(5)]


def test_the_board_holds_few_of_many_large_calls_and_any_size_of_one(pool, monkeypatch):
    monkeypatch.setattr("shoal.executor._messages.PART_BYTES", 3 << 20)
    assert set(pool.map(len, [np.zeros(8 << 20, "uint8")] * 60)) == {8 << 20}
    assert pool.submit(len, bytes(10 << 20)).result(20) == 10 << 20
    board = pool._pool._board
    eventually(lambda: not board.keys("part.*"))
    assert board.stats()["memory"]["reserved"] < 200 << 20


def test_a_killed_worker_costs_a_retry_and_a_deadly_call_only_itself(pool, tmp_path):
    deadly, others = pool.submit(os._exit, 7), pool.map(abs, range(50))
    assert pool.submit(die_unless_exists, tmp_path / "tried").result(20) == "survived"
    with pytest.raises(BrokenProcessPool, match=r"3 attempts.*exited with 7"):
        deadly.result(20)
    assert list(others) == list(range(50))
    for process in pool._processes.values():
        process.kill()
    assert pool.submit(abs, -1).result(20) == 1


def test_running_and_waiting_calls_can_be_cancelled():
    with Executor(1) as pool:
        running, waiting, last = (pool.submit(time.sleep, s) for s in (600, 600, 0))
        eventually(running.running)
        assert not waiting.running() and waiting.cancel() and running.cancel()
        assert len(futures.wait([running, waiting, last], 20).done) == 3
        assert running.cancelled() and not last.cancel()


def test_shutdown_cancels_only_what_has_not_started():
    pool = Executor(1)
    running, waiting = pool.submit(time.sleep, 0.3), pool.submit(time.sleep, 600)
    eventually(running.running)
    pool.shutdown(cancel_futures=True)
    assert running.result(0) is None and waiting.cancelled()
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


def test_a_failed_initializer_breaks_the_pool():
    with Executor(1, initializer=fail, initargs=(Custom(),)) as pool:
        with pytest.raises(BrokenProcessPool, match="initializer"):
            pool.submit(abs, 1).result(20)
        with pytest.raises(BrokenProcessPool):
            pool.submit(abs, 1)


def test_workers_retire_after_max_tasks_per_child():
    with Executor(1, max_tasks_per_child=2) as pool:
        pids = [each.result(20) for each in [pool.submit(os.getpid) for _ in range(4)]]
    assert pids[::2] == pids[1::2] and len(set(pids)) == 2
    with pytest.raises(ValueError, match="fork"):
        Executor(1, multiprocessing.get_context("fork"), max_tasks_per_child=2)


def test_asyncio_can_use_it_and_it_keeps_no_result(pool):
    async def main():
        return await asyncio.get_running_loop().run_in_executor(pool, Custom)

    result = weakref.ref(asyncio.run(main()))
    eventually(lambda: gc.collect() is not None and result() is None)


def test_an_executor_that_is_dropped_finishes_its_calls_and_ends_its_workers():
    pid = Executor(1).submit(os.getpid).result(20)
    eventually(lambda: is_gone(pid))


def test_calls_are_finished_before_the_interpreter_exits():
    code = """
import shoal, time
pool = shoal.Executor(1)
pool.submit(time.sleep, 0.2)
pool.submit(print, "late")
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=30)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, b"late\n", b"")


def test_a_killed_parent_leaves_no_process_and_no_file():
    code = """
import os, shoal, time
pool = shoal.Executor(2)
pool.submit(time.sleep, 600)
print(pool.submit(os.getpid).result(), flush=True)
time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        process = psutil.Process(parent.pid)
        workers, paths = process.children(), [each.path for each in process.memory_maps()]
        parent.kill()
    assert len(workers) == 2 and not any(path.startswith("/dev/shm") for path in paths)
    eventually(lambda: all(is_gone(worker.pid) for worker in workers))


@dataclass(frozen=True)
class Frozen(Exception):
    code: int

    def __reduce__(self):
        return Frozen, (self.code,)


def test_an_exception_that_is_frozen_reaches_its_caller(pool):
    error = pool.submit(fail, Frozen(7)).exception(20)
    assert error == Frozen(7) and "in fail" in str(error.__cause__)


def test_a_submission_cut_short_by_ctrl_c_does_not_hold_up_shutdown(monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    pool = Executor(1)
    monkeypatch.setattr("shoal.executor._calls.send", interrupt)
    with pytest.raises(KeyboardInterrupt):
        pool.submit(abs, -1)
    assert pool.submit(abs, -2).result(20) == 2
    pool.shutdown(wait=False)
    try:
        eventually(lambda: not pool._pool._thread.is_alive())
    finally:
        pool.kill_workers()


def test_a_board_too_full_for_a_call_breaks_the_pool_and_hangs_nobody(monkeypatch):
    def full(*_):
        raise BoardFull("no room")

    with Executor(1) as pool:
        assert pool.submit(abs, -1).result() == 1
        monkeypatch.setattr("shoal.executor._calls.send", full)
        monkeypatch.setattr("shoal.executor._calls.send_again", full)
        with pytest.raises(BrokenProcessPool, match="no room"):
            pool.submit(abs, -2).result(timeout=20)
        with pytest.raises(BrokenProcessPool, match="no room"):
            pool.submit(abs, -3)

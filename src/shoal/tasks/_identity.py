"""This process's id, and new ids for tasks, without a system call for each."""

import os
from collections.abc import Iterator
from itertools import count, repeat
from operator import add

pid: int
task_ids: Iterator[str]


def _renew() -> None:
    global pid, task_ids
    pid = os.getpid()
    task_ids = map(add, repeat(f"{os.urandom(7).hex()}-"), map(repr, count(1)))


_renew()
os.register_at_fork(after_in_child=_renew)

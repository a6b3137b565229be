import gc
import uuid
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, settings

import shoal

settings.register_profile(
    "shoal", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("shoal")

# Files with a test so long that, begun late, it would keep the run waiting.
LONGEST = [
    "tests/board/proofs/test_core.py",
    "tests/hive/test_faults.py",
    "tests/swarm/test_core.py",
    "tests/hive/test_nodes.py",
    "tests/simulation/test_simulation.py",
    "tests/test_docs.py",
    "tests/tasks/test_executor.py",
]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collection makes lasts the whole run, and searching it for garbage is slow."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """xdist gives each worker an equal run of the tests. Each run begins with some long ones."""
    workers = getattr(config, "workerinput", {}).get("workercount", 1)
    if workers == 1:
        return
    files = {name: [] for name in LONGEST}
    rest, ordered = [], []
    for item in items:
        files.get(item.nodeid.partition("::")[0], rest).append(item)
    for worker in range(workers):
        end = len(ordered) + (len(items) - len(ordered)) // (workers - worker)
        ordered += [item for name in LONGEST[worker::workers] for item in files[name]]
        room = max(end - len(ordered), 0)
        ordered += rest[:room]
        del rest[:room]
    items[:] = ordered + rest


@pytest.fixture
def board_name():
    """A name that no board has. Whatever the test makes under it is removed afterwards."""
    name = f"test-{uuid.uuid4().hex[:12]}"
    yield name
    with suppress(shoal.BoardNotFound):
        shoal.Blackboard.remove(name)


@pytest.fixture
def board(board_name):
    with shoal.Blackboard(board_name) as board:
        yield board

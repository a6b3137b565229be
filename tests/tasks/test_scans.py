"""A look through every finished task holds only what it needs of each."""

import tracemalloc

import pytest

from shoal import TaskBus
from tests.tasks.test_bus import claim

TASKS, RESULT_BYTES = 4000, 900


@pytest.fixture
def crowded(board):
    bus = TaskBus(board)
    for number in range(TASKS):
        bus.submit(kind := ("even", "odd")[number % 2], id=str(number))
        claim(bus, kind=kind).complete(bytes(RESULT_BYTES))
    return bus


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_choosing_what_to_evict_does_not_hold_the_results(crowded):
    evictor = crowded._store.evictor
    assert peak_bytes(lambda: evictor.list_oldest(TASKS)) < TASKS * RESULT_BYTES
    assert evictor.listed_bytes > TASKS * RESULT_BYTES


def test_listing_a_few_does_not_hold_the_rest(crowded):
    crowded.submit("odd", id="open")
    assert peak_bytes(lambda: crowded.tasks(limit=3)) < TASKS * RESULT_BYTES
    assert [each.id for each in crowded.tasks(limit=3)] == ["open", "3999", "3998"]
    assert [each.id for each in crowded.tasks("done", "even", 2)] == ["3998", "3996"]
    assert crowded.tasks(limit=0) == []

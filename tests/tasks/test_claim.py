"""A claim writes without reading its task again, and leaves it to the commit to notice a change."""

import time

import pytest

from shoal import TaskBus


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("meanwhile", ["claimed", "done", "postponed"])
def test_a_task_that_has_changed_since_it_was_seen_is_not_leased(open_either, meanwhile):
    slow, quick = TaskBus(open_either()), TaskBus(open_either())
    task_id = quick.submit("k")
    (seen,) = slow.ready()
    lease = quick.claim("quick", ["k"])
    if meanwhile != "claimed":
        lease.complete(1) if meanwhile == "done" else lease.postpone(60)
    worker, reserve = slow._callers.info("slow", ["k"]), slow._scheduler.reserve
    assert not slow._transitions.start(seen, worker, 30.0, time.time(), reserve)
    assert quick.status(task_id).worker == "quick"

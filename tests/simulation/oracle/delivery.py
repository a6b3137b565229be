"""Checks of what became of the decisions' tasks."""

from collections import defaultdict

from tests.simulation.histories import (
    ACTIONS,
)
from tests.simulation.oracle.evidence import PROMPT, UNDELIVERED, Fault, show


def faults(evidence):
    yield from _check_tasks(evidence)
    yield from _check_order(evidence)


def _check_tasks(evidence):
    trace, posts = evidence.trace, defaultdict(list)
    for post in trace.posts:
        posts[post.id].append(post)
    cuts = [each.off for each in trace.reboots] + trace.times("fill")
    for fault in "kill", "stop", "pause":
        cuts += trace.times(fault, "executor", "worker")
    for notice in trace.notices:
        at, record = notice
        if not record["task"]:
            continue
        state, options = trace.tasks.get(record["id"]), ACTIONS[record["action"]]
        if evidence.is_forgotten(record):
            continue
        if state is None:
            # "Reboots": what was not yet on disk is gone, and so is a task that is not durable.
            is_volatile = not options.get("durable", True) and any(
                r.off >= at for r in trace.reboots
            )
            if not (is_volatile or evidence.is_unsaved(at, record)):
                yield Fault("a task was lost", show(notice))
        elif evidence.setup.has_executor:
            yield from _check_delivery(evidence, notice, state, posts[record["id"]], cuts)


def _check_delivery(evidence, notice, state, posts, cuts):
    trace, (at, record) = evidence.trace, notice
    accepted, attempts = (
        sum(p.is_accepted for p in posts),
        ACTIONS[record["action"]].get("attempts"),
    )
    if state not in ("done", *UNDELIVERED) and at < trace.end - 5:
        yield Fault("a task never ended", f"{state}: {show(notice)}")
    elif state == "done" and not accepted:
        yield Fault("a task is done, and was not delivered", show(notice))
    elif accepted > 1 and not cuts:  # "Repeats"
        yield Fault("a notice was delivered twice", show(notice))
    elif attempts and len(posts) > attempts and not trace.reboots:
        yield Fault("an action was tried too often", show(notice))
    elif state == "failed" and not attempts:
        yield Fault("an action was given up within the hour", show(notice))
    elif state == "failed" and not trace.times("fill"):  # "A full board"
        said = (alert["topic"] + alert["message"] for alert in trace.alerts)
        # "Reboots": a task that is not durable is forgotten, perhaps just as it has failed.
        is_forgotten = not ACTIONS[record["action"]].get("durable", True) and any(
            0 <= each.off - post.at < PROMPT for each in trace.reboots for post in posts[-1:]
        )
        if not (is_forgotten or any(record["action"] in text for text in said)):
            yield Fault("an action failed for good with no alert", show(notice))
    is_own_trouble = trace.times("hung", record["action"])
    if posts and not (cuts or is_own_trouble) and posts[0].at > _turn_of(evidence, *notice) + 3:
        yield Fault("an action waited for another", f"{show(notice)} until {posts[0].at:.3f}")


def _turn_of(evidence, at, record):
    """When it was decided, or when the last of those before it in its queue was tried."""
    queue = next((each for each in _queues(evidence) if record in each), [record])
    earlier = {each["id"] for each in queue[: queue.index(record)]}
    return max(
        [evidence.outage_at(at)[1], *(p.at for p in evidence.trace.posts if p.id in earlier)]
    )


def _check_order(evidence):
    """One instance's notices to one action arrive in order. Only a newer alarm cancels one."""
    trace = evidence.trace
    for records in _queues(evidence):
        places = {record["id"]: place for place, record in enumerate(records)}
        arrived = [places[p.id] for p in trace.posts if p.is_accepted and p.id in places]
        if arrived != sorted(arrived):
            yield Fault("notices arrived out of order", f"{records[0]['rule']}: {arrived}")
        for place, record in enumerate(records):
            is_last = all(later["outcome"] == "resolved" for later in records[place + 1 :])
            if is_last and trace.tasks.get(record["id"]) == "cancelled":
                yield Fault("a notice was cancelled with no newer alarm", record["rule"])


def _queues(evidence):
    """Lists of the decisions whose tasks run one at a time."""
    queues = defaultdict(list)
    states = {rule.name for rule in evidence.setup.rules if not rule.is_each}
    for _, record in evidence.trace.notices:
        if record["task"] and record["rule"] in states:
            key = None if "group" in record else record["key"]
            queues[record["rule"], key, record["action"]].append(record)
    return queues.values()

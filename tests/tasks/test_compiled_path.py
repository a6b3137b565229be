"""The compiled steps beside the general ones, which define what they must do."""

import random
import time
from collections import Counter

import pytest

from shoal import Blackboard, LeaseLost, TaskBus, register_serializer
from shoal.errors import BusFull
from shoal.tasks._submission import TaskSubmitter
from shoal.tasks._transitions import Transitions
from shoal.tasks.atomic import submit_with

STEPS = 400
KINDS = ["a", "b", "c"]
UNUSUAL_OPTIONS = [
    {"priority": 2},
    {"priority": -1},
    {"delay": 5},
    {"timeout": 500},
    {"core": True},
    {"needs": {"gpu": 1}},
    {"inputs": {"x": 1}},
    {"affinity": "left"},
    {"attempts": 1},
    {"group": "g"},
    {"group": "g", "priority": 1},
]


class RandomUser:
    """Uses a bus at random, through two handles, on a clock of its own."""

    def __init__(self, board, seed):
        self.random, self.now = random.Random(seed), 2e9
        self.buses = [TaskBus(board, max_tasks=25), TaskBus(board, disposable=True, keep=900)]
        self.ids, self.leases = [], []

    def step(self):
        self.now += self.random.choice([0.001, 0.001, 2.0])
        verbs = [self.submit] * 6 + [self.claim] * 6 + [self.complete] * 5 + [self.interfere]
        try:
            return self.random.choice(verbs)(self.random.choice(self.buses))
        except (LeaseLost, BusFull) as error:
            return repr(error)

    def value(self):
        return self.random.choice([None, 1.5, {"path": "a.png"}, (1, 2), "x" * 900, "y" * 2000])

    def submit(self, bus):
        choose, options = self.random.choice, {}
        if self.random.random() < 0.3:
            options |= choose(UNUSUAL_OPTIONS)
        if self.random.random() < 0.3:
            options["id"] = choose(["one", "é" * 70, *self.ids[-3:], f"named {len(self.ids)}"])
        elif self.ids and self.random.random() < 0.15:
            options["after"] = [choose(self.ids[-5:])]
        elif self.random.random() < 0.05:
            options["deadline"] = self.now + 3000
        task = {"kind": choose(KINDS), "payload": self.value(), **options}
        if "id" in task and self.random.random() < 0.5:
            submit_with(bus, task, lambda tx: tx.set("shoal.mine", len(self.ids)))
            self.ids.append(task["id"])
        else:
            self.ids.append(bus.submit(**task))
        return self.ids[-1]

    def claim(self, bus):
        kinds = self.random.sample(KINDS, self.random.randint(1, 3))
        if lease := bus.claim(self.random.choice(["w1", "w2"]), kinds, lease=600):
            self.leases.append(lease)
            return lease.task

    def complete(self, bus):
        if self.leases:
            self.leases.pop(self.random.randrange(len(self.leases))).complete(self.value())

    def interfere(self, bus):
        match self.random.randrange(8):
            case 6 | 7 if self.leases:  # as a future does, whose process may then die
                bus._store.results.await_(self.leases[-1].task.id, awaiter := str(self.now))
                if self.random.random() < 0.3:
                    bus._store.results.retire(awaiter)
            case 0 if self.ids:
                return bus.cancel(self.random.choice(self.ids[-8:]))
            case 1 if self.ids:
                return bus.retry(self.random.choice(self.ids))
            case 2 if self.leases:
                self.leases.pop().fail("no luck")
            case 3 if self.leases:
                self.leases[-1].postpone(self.random.choice([0, 3]))  # and it keeps the old lease
            case 4:
                bus.configure(rates=self.random.choice([{}, {}, {"a": 0.1}]))
            case 5:
                bus.configure(aliases=self.random.choice([{}, {}, {"c": "b"}]))


def history_of(name, seed, monkeypatch):
    """What each step returned, and every key of the bus after it."""
    with Blackboard(name, size="16MiB", max_keys=4096) as board:
        try:
            user = RandomUser(board, seed)
            monkeypatch.setattr(time, "time", lambda: user.now)
            monkeypatch.setattr(time, "monotonic", lambda: user.now)
            history = []
            step_numbers = iter(lambda: str(len(history)), None)
            monkeypatch.setattr("shoal.tasks._identity.task_ids", step_numbers)
            with board.watch("shoal.*") as watch:
                for _ in range(STEPS):
                    returned = user.step()
                    written = [(c.key, c.value, lifetime(board, c.key)) for c in watch.batch(0)]
                    history.append((returned, sorted(written, key=repr)))
            return history
        finally:
            monkeypatch.undo()
            Blackboard.remove(name)


def lifetime(board, key):
    return (seconds := board.ttl(key)) and round(seconds, -2)


@pytest.mark.parametrize("seed", range(8))
def test_both_paths_make_the_same_writes_and_give_the_same_answers(board_name, seed, monkeypatch):
    compiled = history_of(board_name, seed, monkeypatch)
    monkeypatch.setattr("shoal.tasks.store.has_compiled_path", lambda board: False)
    general = history_of(board_name, seed, monkeypatch)
    for number, (ours, theirs) in enumerate(zip(compiled, general, strict=True)):
        assert ours == theirs, f"at step {number}"


@pytest.mark.parametrize("holder", ["dependent", "future"])
@pytest.mark.parametrize("has_had_holds", [False, True])
def test_a_hold_taken_while_a_task_is_being_completed_is_not_missed(bus, holder, has_had_holds):
    class Interruption:
        """It is encoded with the record, after the last look for holds and before the commit."""

    def hold_once(_):
        if not holds:
            holds.append("t")
            if holder == "future":
                bus._store.results.await_("t", "awaiter")
            else:
                bus.submit("j", after="t")
        return 0

    holds = []
    register_serializer(Interruption, hold_once, int)
    if has_had_holds:
        bus.submit("j", after="another")
    bus.submit("k", id="t")
    lease = bus.claim("w", ["k"])
    lease._record.cpu = Interruption()
    lease.complete(1)
    assert holds and bus.status("t").state == "done"
    assert bus.board.ttl(bus._keys.done("t")) is None


def test_an_ordinary_task_takes_no_general_step(bus, monkeypatch):
    def cycle():
        task_id = bus.submit("k", 1)
        bus.claim("w", ["k"]).complete(2)
        assert bus.result(task_id) == 2

    def counted(name, general):
        return lambda *arguments: calls.update([name]) or general(*arguments)

    cycle()
    calls = Counter()
    steps = (TaskSubmitter, "_submit_small"), (Transitions, "start"), (Transitions, "_complete")
    for owner, name in steps:
        monkeypatch.setattr(owner, name, counted(name, getattr(owner, name)))
    for _ in range(10):
        cycle()
    assert not calls

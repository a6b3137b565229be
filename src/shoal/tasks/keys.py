"""Where a bus keeps what, on its board.

    head          [format, journal path, how many tasks were ever opened]
    ended.N       how many have ended, counted in shards so that workers seldom conflict
    open.ID       the TaskRecord of an unfinished task
    lease.ID      [token, until] while it runs: ephemeral, with a TTL
    done.ID       the TaskRecord of a finished task: with a TTL, unless it is held
    pins.ID       how many unfinished tasks depend on it
    awaited.ID    the awaiter of each future that waits for it
    awaiter.TOKEN there while one handle has futures: ephemeral, so that they end with its process
    holds         written with each new pin or future, and absent if there has never been one
    dropped       how many results were dropped unread, for lack of room; dropped.N says which
    reserve.N     room that is kept back, so that a task can end on a full board
    blob.ID       a payload or result too large for the TaskRecord
    bell          written whenever there may be new work, to wake those who wait
    posted        a history of tasks on their way to the journal; `receipts` says which got there
    leader        there while a submitter is about to collect those; `synced` is written after
    expected      the version that `posted` will reach if the last group all post again
    attempts      a history of Attempts
    failures      the Attempts that failed their tasks for good; its reader declares a history
    damaged       why the journal cannot be read, once some process has found that it cannot
    alerts        a history of [topic, message]; alerted.TOPIC keeps each from repeating
    card.WORKER   a worker's WorkerInfo: ephemeral, with a TTL
    hold.WORKER.N the task that one slot of an executor's worker is running
    dispatcher    on Redis, the lease of the process that offers tasks to workers
    rate.KIND     when the next task of a limited kind may start
    bound.KIND    only ever locked, by a call that counts its kind's unfinished tasks
    stats         the KindStats of each kind, and each canary's counts
    memo.*        what the journal keeps beside tasks: rules, profiles and use of quotas

A finished task that has been read also has a list of spare keys, shoal.spare.tasks.BUS.ID.

A task has either an open key or a done key, and one transaction moves it across. A lease's token
is the version that the open key had when it was claimed, so it is never used twice. Whatever
changes a running task deletes its lease.
"""

from hashlib import blake2b

from shoal.board.spare import SPARE_

FORMAT = 2  # 1 had no awaited, read, dropped or reserve keys, and shorter records
SHARDS = 16
ATTEMPTS_HELD = 4096
ALERTS_HELD = 64
LONGEST_NAME = 24


def slug(text: str) -> str:
    """The part of a key that stands for `text`: itself if it fits, and otherwise its hash."""
    if len(text) <= 64 and text.isascii() and text.isprintable() and text[:1] != "#":
        return text
    return "#" + blake2b(text.encode(errors="surrogatepass"), digest_size=20).hexdigest()


class Keys:
    """The keys of one bus. A name that ends in an underscore is a prefix, for a slug to follow."""

    def __init__(self, bus: str) -> None:
        plain = bus.isascii() and bus.replace("-", "a").replace("_", "a").isalnum()
        if not plain or len(bus) > LONGEST_NAME:
            raise ValueError(
                f"a bus's name is 1 to {LONGEST_NAME} letters, digits, - and _, not {bus!r}"
            )
        root = f"shoal.tasks.{bus}."
        self.head = root + "head"
        self.ended = [f"{root}ended.{shard}" for shard in range(SHARDS)]
        self.bell = root + "bell"
        self.posted = root + "posted"
        self.receipts = root + "receipts"
        self.leader = root + "leader"
        self.synced = root + "synced"
        self.expected = root + "expected"
        self.attempts = root + "attempts"
        self.failures = root + "failures"
        self.damaged = root + "damaged"
        self.alerts = root + "alerts"
        self.holds = root + "holds"
        self.dropped = root + "dropped"
        self.dispatcher = root + "dispatcher"
        self.stats = root + "stats"
        self.rules = root + "memo.rules"
        self.open_ = root + "open."
        self.lease_ = root + "lease."
        self.done_ = root + "done."
        self.pins_ = root + "pins."
        self.awaited_ = root + "awaited."
        self.awaiter_ = root + "awaiter."
        self.read_ = f"{SPARE_}tasks.{bus}."
        self.reserve_ = root + "reserve."
        self.blob_ = root + "blob."
        self.worker_ = root + "card."
        self.slot_ = root + "hold."
        self.rate_ = root + "rate."
        self.bound_ = root + "bound."
        self.alerted_ = root + "alerted."
        self.profile_ = root + "memo.profile."
        self.usage_ = root + "memo.usage."

    def done(self, task_id: str) -> str:
        """The key that appears when the task ends."""
        return self.done_ + slug(task_id)

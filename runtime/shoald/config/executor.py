"""The `[executor]`, `[worker.NAME]` and `[canary.KIND]` tables."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, field
from msgspec.structs import asdict

from shoal.tasks.fleet.scoring import AFFINITY_REACH_SECONDS
from shoal.units import Duration, Size, parse_duration, parse_rate, parse_size
from shoald.fields import ConfigError, ConfigTable, Period, check_call, nearest
from shoald.needs import Needs, Part

if TYPE_CHECKING:
    from shoald.config import Config

ACTIONS_POOL = "executor"
MAX_PROCESSES = 1024  # of one worker
Policy = Literal["fifo", "scored", "swarm"]
Share = Annotated[float, Meta(ge=0, le=1)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]
Text = Annotated[str, Meta(min_length=1, max_length=200)]

_NAME = re.compile(r"[\w.-]{1,48}")


class ExecutorConfig(ConfigTable, frozen=True, kw_only=True):
    """The processes that run actions, and what holds for every worker."""

    workers: Annotated[int, Meta(ge=1, le=1024)] = 2
    """How many processes run actions, besides spare ones.

    While they are all busy, the executor starts spare ones, within about a second: one for each
    waiting action that is not running anywhere, and up to eight for each action's urgent tasks. A
    spare process exits after 5 s without work. With `workers = 1` there are none, and actions run
    strictly one at a time.
    """
    dispatch: Policy = "fifo"
    """The policy that chooses who gets a task.

    `scored` takes the best pair of worker and task by 0.4 urgency + 0.3 success rate + 0.2 (1 −
    load) + 0.1 fit. Urgency is 1 for the first task in the queue or one at its deadline, and 0 a
    step of priority or a minute away. The success rate is that of the worker's last 20 or so runs
    of the kind, times its quality in the last trial. Fit is its speed against the fastest, times
    how fully the task's `needs` use it. Pairs within 0.05 of the best take turns by `weight`, and a
    winner that does not act within 50 ms loses the task to any free worker.

    Under any policy, a slot whose tasks take under 10 ms trades a little order for speed: it may
    work from a view up to 20 ms old, and leaves up to 64 tasks to a worker that has won a race.
    """
    shadow: Policy | None = None
    """A policy that decides beside the live one, without acting."""
    affinity_wait: Duration = 0.0
    """Under `scored`, how long a task is kept for a worker whose last task had its `affinity`.

    Where there are several workers for each affinity, try a quarter of the time that a switch
    takes. A task with a deadline is never kept. In a hive, setting this or `affinity_reach` has
    each worker follow the bus itself, which costs Redis more than the dispatcher does.
    """
    affinity_reach: Duration = AFFINITY_REACH_SECONDS
    """Under `scored`, how far behind the head of the queue a task may go first by `affinity`.

    Ten switches or more keep a backlog from being spent on switching. Past a head of higher
    priority, the reach is at most 5 s.
    """
    drain: Duration = 20.0
    """How long running tasks may take to finish, at a stop or a reload."""
    rates: dict[str, str] = field(default_factory=dict)
    """The most starts of each kind of task, as in `{ resize = "10/1s" }`.

    Without the daemon, `bus.configure` sets rates, aliases and canaries. The daemon replaces all
    three when it starts.
    """
    aliases: dict[str, Text] = field(default_factory=dict)
    """The new name of each kind that was renamed."""

    @property
    def starts_per_second(self) -> dict[str, float]:
        rates = {kind: parse_rate(rate) for kind, rate in self.rates.items()}
        return {kind: count / seconds for kind, (count, seconds) in rates.items()}


class ResourcesConfig(ConfigTable, frozen=True, kw_only=True):
    """What a worker can give one task."""

    cpu: Amount | None = None
    """The number of cores. Default: the machine's."""
    memory: Size | None = None
    """The amount of memory. Default: the machine's."""
    gpu: Amount | None = None
    """The number of GPUs."""

    @property
    def given(self) -> dict[str, Any]:
        return {name: most for name, most in asdict(self).items() if most is not None}


class QuotaConfig(ConfigTable, frozen=True, kw_only=True):
    """How much a worker may use."""

    cpu: float | str | None = None
    """The CPU time a day, as a duration or `"learned"`."""
    memory: int | str | None = None
    """The peak memory, as a size or `"learned"`."""

    @property
    def limits(self) -> dict[str, float | str]:
        given: list[tuple[str, Any, Any]] = [
            ("cpu", self.cpu, parse_duration),
            ("memory", self.memory, parse_size),
        ]
        return {
            name: limit if limit == "learned" else parse(limit)
            for name, limit, parse in given
            if limit is not None
        }

    def __post_init__(self) -> None:
        if not self.limits or 0 in self.limits.values():
            raise ValueError('give cpu or memory an amount above 0, or "learned"')


class WorkerConfig(Part, frozen=True, kw_only=True):
    """A worker with handlers of your own.

    Its processes import the handlers, from the config's folder first, and claim tasks themselves.

    - On a timeout or a cancel, a plain handler's process is killed with all that it started. An
      async handler is cancelled, and killed if it has not ended in 5 s.
    - On a cancel or a deadline, a plain `@bus.task` function may finish, and its result is dropped.
      It is killed at its `timeout`, or if it runs on for as long as `lease`. A batch is stopped
      only once that is due for every task in it.
    - A process that dies is replaced, and its tasks have used an attempt. So is one that holds no
      task and misses four beats.
    - A slow import is waited for, though the executor reports ready after 30 s. One that fails
      raises an alert and is tried again, while the other workers go on.

    A kind's usual time from ready to done is learned from at least 50 runs. When the last 10 or so
    take three times that, and over 60 ms, `core` tasks go first until 30 s pass without it. Stuck
    tasks, overload and quotas each raise an alert once an hour at most. Outside the daemon, alerts
    are warnings on the logger `shoal.tasks`.
    """

    handlers: Annotated[dict[str, str], Meta(min_length=1)]
    """A `"module:function"` for each kind of task."""
    initializer: str | None = None
    """A `"module:function"` that each of its processes calls first, as to load a model.

    It takes no argument, and may be async. The process is ready, and takes tasks, once it returns.
    If it raises, the worker cannot start: that raises an alert, and it is tried again.
    """
    concurrency: Annotated[int, Meta(ge=1, le=10_000)] = 2
    """How many tasks it runs at once."""
    version: Text = "1"
    """The version by which a canary knows it."""
    resources: ResourcesConfig = field(default_factory=ResourcesConfig)
    """What it can give one task, to match the task's `needs`. Default: the machine's."""
    weight: Annotated[float, Meta(gt=0, le=1e6)] = 1.0
    """Its share of the near ties in `scored` dispatch."""
    dispatch: Policy | None = None
    """The policy that chooses who gets its tasks. Default: the executor's."""
    accepts: str | None = None
    """A `"module:function"` that is given a task, and returns false to refuse it.

    That task is offered to it again only once it restarts or is admitted, or after `shoal tasks
    retry`. Three refusals in a row cut its weight by 20%, and five bench it.
    """
    lease: Period = 30.0
    """How long a task stays its own without a renewal."""
    renew: Period | None = None
    """The time between renewals. Default: a third of `lease`.

    It may not be longer than that.
    """
    beat: Period = 5.0
    """The time between signs of life.

    A worker is suspect after three missed beats, and removed after six.
    """
    quota: QuotaConfig | Literal["learned"] | None = None
    """Past this, the worker takes only `core` tasks.

    It raises an alert, and that lasts for the rest of the day (UTC). Use is measured at each beat,
    for a whole process. `"learned"` is 20% above the 95th percentile of the last 7 days that it
    ran, and no limit until it has 7.
    """
    on_demand: bool = False
    """Start it only when there is work."""
    idle: Period = 30.0
    """With `on_demand`, stop it after this long without work."""

    def needs(self, directory: Path) -> Needs:
        has_gpu = bool(self.resources.gpu)
        return Needs(
            calls=[*filter(None, [*self.handlers.values(), self.accepts, self.initializer])],
            devices=["char-drm", "char-kfd", "char-nvidia*"] * has_gpu,
            groups=["video", "render"] * has_gpu,
            sees_processes=True,
        )


class CanaryConfig(ConfigTable, frozen=True, kw_only=True):
    """Send a share of a kind's tasks to one version, and roll it back if it fails more often.

    Retries go to the stable workers, which also take the canary's share while none of its workers
    is up. `shoal workers canaries` shows the error rate and latency of each side.
    """

    version: Text
    """The version of the workers on trial."""
    share: Share = 0.1
    """The share of first attempts that they get."""
    min_tasks: Annotated[int, Meta(ge=1)] = 100
    """How many runs there must be before it is judged."""
    max_error_increase: Share = 0.05
    """Roll back if its error rate is this much over the others'."""


def check(config: Config) -> None:
    executor = config.executor
    own = (worker.dispatch for worker in config.worker.values())
    if "scored" not in (executor.dispatch, executor.shadow, *own):
        for name in ("affinity_wait", "affinity_reach"):
            if getattr(executor, name) != getattr(ExecutorConfig(), name):
                why = 'does nothing unless some dispatch or shadow is "scored"'
                raise ConfigError(f"executor.{name}", why)
    for kind, rate in executor.rates.items():
        try:
            parse_rate(rate)
        except ValueError as error:
            raise ConfigError(f"executor.rates.{kind}", str(error)) from None
    for old, new in executor.aliases.items():
        if new in executor.aliases:
            raise ConfigError(f"executor.aliases.{old}", f'"{new}" is itself renamed')
    for table, kinds in (("executor.rates", executor.rates), ("canary", config.canary)):
        for kind in kinds.keys() & executor.aliases.keys():
            why = f'"{kind}" is an old name: use "{executor.aliases[kind]}"'
            raise ConfigError(f"{table}.{kind}", why)
    for name, worker in config.worker.items():
        _check_worker(name, worker)
    for kind, canary in config.canary.items():
        versions = {w.version for w in config.worker.values() if kind in w.handlers}
        if len(versions) > 1 and canary.version not in versions:
            hint = nearest(canary.version, versions)
            why = f'no worker for "{kind}" has version "{canary.version}"{hint}'
            raise ConfigError(f"canary.{kind}.version", why)


def _check_worker(name: str, worker: WorkerConfig) -> None:
    place = f"worker.{name}"
    if not _NAME.fullmatch(name):
        raise ConfigError(place, "a worker's name is up to 48 letters, digits, dots, - and _")
    if name == ACTIONS_POOL:
        raise ConfigError(place, "the processes that run actions have that name: choose another")
    calls = {f"handlers.{kind}": call for kind, call in worker.handlers.items()}
    hooks = {"accepts": worker.accepts, "initializer": worker.initializer}
    for where, call in (calls | hooks).items():
        if call is not None:
            check_call(f"{place}.{where}", call)
    if worker.lease < 1:
        raise ConfigError(f"{place}.lease", "the daemon cannot keep a lease of under a second")
    if worker.renew is not None and worker.lease / worker.renew < 3 - 1e-9:
        why = f"must be a third of the lease or less, which is {worker.lease / 3:.3g} s"
        raise ConfigError(f"{place}.renew", why)

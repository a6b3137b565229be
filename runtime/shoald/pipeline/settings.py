"""Each process's slice of the pipeline.

A process is handed its slice and nothing else of the config, and a reload restarts it exactly when
that slice no longer compares equal. So no process can be left running on an outdated setting.
"""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import tzinfo
from fnmatch import fnmatchcase
from typing import Any

from msgspec.structs import asdict

from shoal.board import to_json
from shoal.decide.policy import Policy
from shoal.decide.template import Template
from shoal.errors import BoardFull, ShoalError
from shoal.tasks import Permanent, Task
from shoal.tasks.keys import slug
from shoald.config.executor import CanaryConfig, ExecutorConfig, WorkerConfig
from shoald.config.hive import HiveConfig
from shoald.config.observer import ObserverConfig
from shoald.config.swarm import SwarmConfig
from shoald.kinds import Action, Capture, CapturedKeys, Invocation
from shoald.kinds.action import ActionInput, KeyWrite
from shoald.process import action_keys, attachments
from shoald.process.context import Context
from shoald.process.secrets import hidden_in

_OUTPUT_SECONDS = 600.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FollowedKeys:
    """Keys that rules read. The rules keep a cursor on each, which its writer can wait for."""

    keys: frozenset[str] = frozenset()
    patterns: frozenset[str] = frozenset()

    def includes(self, key: str) -> bool:
        return key in self.keys or any(fnmatchcase(key, pattern) for pattern in self.patterns)


@dataclass(frozen=True)
class Delivery:
    """How a decision for one action becomes a task, and is carried out."""

    name: str
    action: Action
    templates: Mapping[str, Template] = field(compare=False)  # they follow from `action`
    code: tuple[str, ...] = ()  # digests of the app's functions that an approval is for

    @property
    def task_options(self) -> dict[str, Any]:
        """The keywords of `TaskBus.submit` that the action settles."""
        return {"kind": self.name, **self.action.task_options}

    @property
    def is_direct(self) -> bool:
        """Whether its task may be submitted with nothing written to disk first."""
        return not (self.action.durable or self.action.limit or self.action.disturbs)

    def perform(self, context: Context, task: Task) -> object:
        """The handler of its tasks."""
        run = Invocation(context, task, self.templates)
        if context.dry_run:
            what = f"{self.name} ({self.action.kind}): {run.message}"
            log.info("dry run: would do %s", what, extra={"task_id": task.id})
            return None
        try:
            result = self.action.perform(run)
        except Exception:
            if (self.action.result or run.is_evidence) and run.output:
                with suppress(BoardFull, TimeoutError):
                    key = action_keys.OUTPUT + slug(task.id)
                    context.board.set(key, run.output, ttl=_OUTPUT_SECONDS)
            raise
        finally:
            attachments.hand_over(context, task.payload)
        self._record_success(context, run.output)
        return result

    def needs_approval(self, payload: dict[str, Any]) -> bool:
        """Whether the task of this decision would wait for a person, and not run or fail."""
        with suppress(Permanent):
            task = Task(payload["id"], self.name, payload)
            return self.action.needs_approval(ActionInput(task, self.templates))
        return False

    def describe(self, payload: dict[str, Any]) -> str:
        """What the task of this decision would do."""
        task = Task(payload["id"], self.name, payload)
        return self.action.describe(ActionInput(task, self.templates))

    def writes(self, payload: dict[str, Any], now: float) -> list[KeyWrite]:
        """What the task of this decision would write if it succeeded, without running it."""
        task = Task(payload["id"], self.name, payload)
        return self.action.writes(ActionInput(task, self.templates), now)

    def _record_success(self, context: Context, output: Any) -> None:
        """The deed is done, so an error here must not have it done again."""
        try:
            action_keys.clear_failing(context.board, self.name)
            if self.action.result:
                kept = hidden_in(
                    to_json(output),
                    lambda text: context.hide(text).encode(errors="replace").decode(),
                )
                with context.board.transaction() as tx:
                    for key, value, _ in self.action.result_writes(kept, time.time()):
                        tx.set(key, value)
        except (ShoalError, TimeoutError, ValueError, OverflowError, RecursionError) as error:
            why = f"{self.name} succeeded, but that cannot be recorded: {error}"
            context.alert(f"result.{self.name}", why)


@dataclass(frozen=True)
class CaptureSettings:
    name: str
    capture: Capture
    zone: tzinfo
    keys: CapturedKeys
    followed: FollowedKeys  # of its own keys, those for whose rules it waits
    is_status_read: bool = False  # a rule looks at `keys.status`


@dataclass(frozen=True)
class RuleSettings:
    policy: Policy
    deliveries: Mapping[str, Delivery]
    zone: tzinfo
    timezone: str  # the zone's name, for `zone_named`
    captures: frozenset[str]  # their names; a capture declares its own keys' history
    restored: tuple[str, ...]  # prefixes of the keys whose writes may only restore a state


@dataclass(frozen=True)
class ExecutorSettings:
    executor: ExecutorConfig
    workers: Mapping[str, WorkerConfig]
    canaries: Mapping[str, CanaryConfig] = field(default_factory=dict)
    deliveries: Mapping[str, Delivery] = field(default_factory=dict)
    after_alerts: frozenset[str] = frozenset()  # the rules that an alert can set off
    hive: HiveConfig | None = None  # if there is one, the workers serve its bus
    in_hive: bool = False  # these workers also run on a hive's bus, here or in another process

    @property
    def bus_options(self) -> dict[str, Any]:
        """The keywords of `TaskBus.configure`."""
        return {
            "rates": self.executor.starts_per_second,
            "aliases": self.executor.aliases,
            "canaries": {kind: asdict(canary) for kind, canary in self.canaries.items()},
        }


@dataclass(frozen=True)
class SwarmSettings:
    swarm: SwarmConfig
    places_tasks: bool


@dataclass(frozen=True)
class ObserverSettings:
    observer: ObserverConfig
    secrets: str  # their names, so that it restarts to hide a new one
    hive: HiveConfig | None = None  # whose tasks and plans the listener shows


@dataclass(frozen=True)
class NodeSettings:
    hive: HiveConfig
    tasks: ExecutorSettings
    observer: ObserverConfig

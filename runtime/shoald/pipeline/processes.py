"""Which processes a config calls for, and the slice that each is handed."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum

from shoald.config import Config
from shoald.config.swarm import SwarmConfig, places_tasks
from shoald.needs import Part
from shoald.pipeline._alert_loops import rules_after_alerts
from shoald.pipeline.settings import (
    CaptureSettings,
    ExecutorSettings,
    NodeSettings,
    ObserverSettings,
    RuleSettings,
    SwarmSettings,
)
from shoald.process.restart import Limits

LIMITS = Limits(start=60.0, silence=15.0, drain=10.0)
RULES = "decision.fast"
_READY_AFTER_SECONDS = 0.5  # for a program that gives no sign of life


class Stage(IntEnum):
    """The order of stopping: each stage finishes what the ones before it have handed on."""

    SENSE = 0
    DECIDE = 1
    ACT = 2
    RECORD = 3


@dataclass(frozen=True)
class ProcessSpec:
    """One child of the supervisor. A reload restarts it when this no longer compares equal."""

    name: str
    stage: Stage
    module: str | None  # it has `run(context, settings)`; None for a user's program
    settings: object
    limits: Limits
    code: tuple[str, ...] = ()  # digests of the app's functions that its settings name


def processes_of(
    config: Config, captures: Mapping[str, CaptureSettings], rules: RuleSettings
) -> dict[str, ProcessSpec]:
    specs = *_own(config, captures, rules), *_programs(config)
    return {spec.name: replace(spec, code=_code_of(spec.settings, config)) for spec in specs}


def _code_of(settings: object, config: Config) -> tuple[str, ...]:
    """The rules need none: their policy holds the digests of their functions."""
    app, texts = config.app, ""
    parts: list[Part] = []
    match settings:
        case CaptureSettings():
            parts = [settings.capture]
        case ExecutorSettings():
            parts = [*settings.workers.values(), *(d.action for d in settings.deliveries.values())]
            texts = " ".join(
                text for each in settings.deliveries.values() for text in each.templates
            )
        case Part():
            parts = [settings]
    if not app.digests:
        return ()
    calls = [call for part in parts for call in part.needs(config.directory).calls]
    calls += [function.call for name, function in app.functions.items() if name in texts]
    return tuple(app.digests[call] for call in calls if call in app.digests)


def _own(
    config: Config, captures: Mapping[str, CaptureSettings], rules: RuleSettings
) -> Iterator[ProcessSpec]:
    def process(name: str, stage: Stage, module: str, settings: object) -> ProcessSpec:
        drain = LIMITS.drain + (executor.drain if stage is Stage.ACT else 0.0)
        return ProcessSpec(name, stage, f"shoald.{module}", settings, replace(LIMITS, drain=drain))

    executor, hive = config.executor, config.hive
    tasks = ExecutorSettings(
        executor, config.worker, config.canary, in_hive=bool(hive and config.worker)
    )
    swarm = config.swarm or (SwarmConfig() if places_tasks(config) else None)
    for name, capture in captures.items():
        yield process(f"capture.{name}", Stage.SENSE, "capture", capture)
    if rules.policy.rules:
        yield process(RULES, Stage.DECIDE, "decision.fast", rules)
    if config.rule and config.llm:
        yield process("decision.slow", Stage.DECIDE, "decision.slow", config.llm)
    if swarm:
        yield process("swarm", Stage.DECIDE, "swarm", SwarmSettings(swarm, places_tasks(config)))
    if config.action or config.worker or config.canary or executor.rates or executor.aliases:
        acting = replace(
            tasks, deliveries=rules.deliveries, after_alerts=rules_after_alerts(config)
        )
        yield process("executor", Stage.ACT, "executor", acting)
    if hive:
        yield process("hive", Stage.RECORD, "hive", NodeSettings(hive, tasks, config.observer))
    if hive and config.worker:
        serving = ExecutorSettings(executor, config.worker, hive=hive, in_hive=True)
        yield process("executor.hive", Stage.ACT, "executor.hive", serving)
    if config.rule or config.action or config.worker or swarm or config.observer.listen:
        shown_hive = hive if config.observer.listen else None
        observing = ObserverSettings(config.observer, repr(config.secrets), shown_hive)
        yield process("observer", Stage.RECORD, "observer.process", observing)
    if config.board.persist:
        yield process("persist", Stage.RECORD, "supervisor.persist", config.board.persist)


def _programs(config: Config) -> Iterator[ProcessSpec]:
    for name, program in config.process.items():
        limits = replace(LIMITS, start=_READY_AFTER_SECONDS, silence=math.inf)
        if alive := program.alive:
            limits = replace(LIMITS, start=alive.within, silence=alive.within, grace=alive.grace)
        yield ProcessSpec(f"process.{name}", Stage.SENSE, None, program, limits)

"""Plans from files: Shoal's own in JSON or TOML, and WfFormat workflows."""

import json
import tomllib
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from shoal.plans._graph import Plan, PlanError, Step

MAX_FILE_BYTES = 64 << 20


def load(path: str | PathLike[str]) -> Plan:
    """Read a plan. A name that ends in .toml means TOML, and any other JSON, of up to 64 MiB."""
    path = Path(path)
    try:
        document = _document(path)
        if isinstance(document, dict) and "workflow" in document:
            return _from_wfformat(document, path.stem)
        return Plan.from_document(document, path.stem)
    except OSError as error:
        raise PlanError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise PlanError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise PlanError(f"{path}:{error.lineno}: not one JSON document: {error.msg}") from None
    except tomllib.TOMLDecodeError as error:
        raise PlanError(f"{path}: not TOML: {error}") from None
    except RecursionError:
        raise PlanError(f"{path}: nested too deeply") from None
    except (PlanError, ValueError) as error:
        raise PlanError(f"{path}: {error}") from None


def _document(path: Path) -> object:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise PlanError(f"larger than {MAX_FILE_BYTES >> 20} MiB")
    text = data.decode("utf-8-sig")
    if path.suffix.lower() == ".toml":
        return tomllib.loads(text)
    return json.loads(text, object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would let a second step of the same name replace the first in silence."""
    table = {}
    for key, value in pairs:
        if key in table:
            raise PlanError(f"{key!r} is given twice")
        table[key] = value
    return table


class _Specified(msgspec.Struct):
    id: str
    name: str
    parents: list[str] = []
    children: list[str] = []


class _Executed(msgspec.Struct, rename="camel"):
    id: str
    runtime_in_seconds: float


class _Specification(msgspec.Struct):
    tasks: list[_Specified]


class _Execution(msgspec.Struct):
    tasks: list[_Executed]


class _Workflow(msgspec.Struct):
    specification: _Specification
    execution: _Execution


def _from_wfformat(document: dict[str, Any], name: str) -> Plan:
    try:
        workflow = msgspec.convert(document["workflow"], _Workflow)
    except msgspec.ValidationError as error:
        raise PlanError(f"not a WfFormat 1.5 workflow with measured times: {error}") from None
    tasks = _without_repeats([(task.id, task) for task in workflow.specification.tasks])
    seconds = _without_repeats([(t.id, t.runtime_in_seconds) for t in workflow.execution.tasks])
    # An edge counts if either end lists it.
    parents = {key: dict.fromkeys(task.parents) for key, task in tasks.items()}
    for key, task in tasks.items():
        if key not in seconds:
            raise PlanError(f"step {key!r}: has no runtimeInSeconds")
        for child in task.children:
            if child not in tasks:
                raise PlanError(f"step {key!r}: there is no step {child!r}")
            parents[child][key] = None
    steps = {
        key: Step(kind=task.name or key, after=tuple(parents[key]), seconds=seconds[key])
        for key, task in tasks.items()
    }
    return Plan(steps, name)

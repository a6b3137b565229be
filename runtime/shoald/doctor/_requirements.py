"""Checks of what a config relies on: its files, its programs and its LLM server."""

import json
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shoal import storage
from shoal.tasks.fleet.monitor import check_journal
from shoal.units import format_size
from shoald import preflight
from shoald.config import Config
from shoald.doctor._finding import Finding
from shoald.fields import nearest
from shoald.needs import Needs
from shoald.pipeline import Pipeline

LITTLE_DISK = 64 * 2**20
LLM_TIMEOUT = 5.0
_DATABASES = {"journal.db": check_journal, "decide.db": storage.check, "history.db": storage.check}


def check_files(config: Config) -> Iterator[Finding]:
    pipeline = Pipeline.compile(config)
    found = [*_check_access(pipeline), *_check_privacy(config)]
    remedy = "correct the config, or put that in place before it is needed"
    found += [Finding("warning", "files", lack, remedy) for lack in preflight.warnings(pipeline)]
    yield from found or [Finding("ok", "files", "this user can use all that the config names")]
    free = shutil.disk_usage(_nearest_existing(config.state_dir)).free
    detail = f"{format_size(free)} is free for {config.state_dir}"
    if free < LITTLE_DISK:
        yield Finding("problem", "disk", detail, "make room: durable tasks need it to be accepted")
    else:
        yield Finding("ok", "disk", detail)


def check_databases(config: Config) -> Iterator[Finding]:
    found = []
    for name, check in _DATABASES.items():
        path = config.state_dir / name
        try:
            check(path)
            for aside in sorted(path.parent.glob(f"{name}.damaged*"))[:1]:
                detail = f"{name} was once damaged, and was set aside as {aside}"
                found.append(
                    Finding("warning", "databases", detail, "check the disk, then delete it")
                )
        except storage.DamagedFile as error:
            remedy = "check the disk, and restart the daemon, which sets the file aside"
            found.append(Finding("problem", "databases", str(error).rpartition(": ")[0], remedy))
        except (storage.StorageError, OSError) as error:
            found.append(Finding("warning", "databases", str(error), "run as the daemon's user"))
    yield from found or [Finding("ok", "databases", "none in the state directory is damaged")]


def _check_access(pipeline: Pipeline) -> Iterator[Finding]:
    needs = {"state_dir": Needs(writes=[pipeline.config.state_dir])} | pipeline.needs
    for place, each in needs.items():
        for there in map(_nearest_existing, each.writes):
            if not os.access(there, os.W_OK):
                remedy = f"chown {there} to the daemon's user, or choose another path"
                yield Finding("problem", "files", f"{place}: cannot write to {there}", remedy)
        for path in each.reads:
            there = _nearest_existing(path)
            if not os.access(there, os.R_OK if there == path else os.X_OK):
                remedy = "add the daemon's user to its group, or change its mode"
                yield Finding("problem", "files", f"{place}: cannot read {there}", remedy)


def _check_privacy(config: Config) -> Iterator[Finding]:
    for path, bits, why, mode in (
        (config.path, stat.S_IWOTH, "anyone can change it, and so run commands", "o-w"),
        (config.state_dir / "token", 0o077, "other users can get at the API's token", "600"),
    ):
        with suppress(OSError):
            if path and path.stat().st_mode & bits:
                yield Finding("problem", "permissions", f"{path}: {why}", f"chmod {mode} {path}")


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def check_llm(config: Config) -> Iterator[Finding]:
    """Ask the server for its list of models, which costs nothing and uses none of the budget."""
    if (llm := config.llm) is None:
        return
    from shoald.llm import LlmError, is_azure, list_models  # aiohttp is slow to import

    if llm.api_key_env and not os.environ.get(llm.api_key_env, "").strip():
        remedy = "set it here, and for a service in the unit's EnvironmentFile"
        yield Finding("problem", "llm", f"the environment has no {llm.api_key_env}", remedy)
        return
    url = llm.url.partition("?")[0]  # a query may hold a key
    try:
        status, reply, _ = list_models(llm, LLM_TIMEOUT)
    except LlmError as error:
        detail = f"{url}: {error}"
        yield Finding("problem", "llm", detail, "start the server, or correct [llm] url")
        return
    if status == 200:
        yield _check_models(url, llm.model, reply)
    elif status == 404 and is_azure(llm):
        detail = f"{url} answers, but has no list of models, so the deployment is not checked"
        yield Finding("warning", "llm", detail, "try it with `shoal backtest --llm`")
    else:
        remedy = {
            401: "put a valid key in the variable that [llm] api_key_env names",
            403: "put a valid key in the variable that [llm] api_key_env names",
            404: 'check [llm] url, which usually ends in "/v1"',
            407: "put the proxy's user and password in its URL, or list the server in NO_PROXY",
        }.get(status, "see the server's log; it may still be loading its model")
        yield Finding("problem", "llm", f"{url} answers with status {status}", remedy)


def _check_models(url: str, wanted: str, reply: bytes) -> Finding:
    try:
        models = [str(model["id"]) for model in json.loads(reply)["data"]]
    except (ValueError, LookupError, TypeError, RecursionError):
        remedy = 'check [llm] url, which usually ends in "/v1"'
        return Finding("problem", "llm", f"{url} answers, but not with a list of models", remedy)
    if wanted in models or f"{wanted}:latest" in models:
        return Finding("ok", "llm", f'{url} offers "{wanted}"')
    return Finding(
        "warning",
        "llm",
        f'{url} answers, but does not list "{wanted}"{nearest(wanted, models)}',
        f"load that model, or set [llm] model to one of: {', '.join(models[:8])}",
    )

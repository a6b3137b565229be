"""The config file. Each area's tables are in a module of their own, and are joined here."""

import operator
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import tzinfo
from functools import reduce
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

import msgspec
from msgspec import field

from shoal.decide.policy import Governor, Heartbeat
from shoal.decide.rule import Rule
from shoald.config import _kinds, _parameters, executor, mcp, odd_spaces, rules, supervisor, swarm
from shoald.config._convert import MAX_DEPTH, Converter
from shoald.config.app_source import MAX_BYTES, AppSource, read_file
from shoald.config.declaration import Declaration
from shoald.config.executor import CanaryConfig, ExecutorConfig, WorkerConfig
from shoald.config.hive import HiveConfig
from shoald.config.mcp import McpConfig
from shoald.config.observer import ObserverConfig
from shoald.config.rules import Llm, Test
from shoald.config.supervisor import BoardConfig, ProcessConfig
from shoald.config.swarm import SwarmConfig
from shoald.fields import ConfigError, ConfigTable, nearest, within
from shoald.kinds import ACTIONS, CAPTURES, Action, Capture
from shoald.process.secrets import Secrets
from shoald.process.zones import machine_zone_name, zone_named

__all__ = [
    "MAX_BYTES",
    "MAX_DEPTH",
    "Config",
    "ConfigError",
    "load",
    "of_app",
    "parse",
    "read_document",
    "rule_of",
    "schema",
]

_AREAS = (supervisor, _kinds, rules, _parameters, executor, swarm, mcp)


class ConfigFile(ConfigTable, frozen=True, kw_only=True):
    """These fields come before any table.

    The file is UTF-8, of at most 4 MiB, and nested at most 32 deep. In a path, `~` is the home
    directory, and in a duration `min` is the same as `m`. A process with nothing to do is not
    started. `shoal check` refuses a mistake, and names its place. It also warns of what is valid
    but cannot work, such as a key that no capture writes, a field that has no effect, or a
    no-break space.

    `${VAR}` in a string is replaced from the environment, once, and `$${VAR}` stands for the text
    `${VAR}`. A number can come that way too, as in `workers = "${WORKERS}"`. What the
    environment lacks is taken from the `NAME=value` lines of `box.env`, beside `box.toml`. A reload
    reads both files again, but not the environment. The systemd unit puts `box.env` in the
    environment, so there it takes a restart to change a secret.

    Each such value, and the LLM's key, is a secret. Wherever it would appear in a log line, an
    alert or an error, also in your programs' output, `${VAR}` appears instead. Quoted and
    URL-encoded spellings are caught; other encodings, such as base64, are not. A value shorter than
    six characters is hidden only where it stands as a word. A secret that you put in a rule's
    `message` or in a key's value is data, and goes wherever that goes.
    """

    name: str
    """The name of the daemon and of its board.

    It is up to 64 letters, digits, `_`, `-` or `.`.
    """
    state_dir: Path | None = None
    """Where everything that outlives a reboot is kept. Default: systemd's `$STATE_DIRECTORY`, else
    `$XDG_STATE_HOME/shoal/NAME`, else `~/.local/state/shoal/NAME`.
    """
    timezone: str | None = None
    """The zone of schedules, quiet hours and times that state none, such as `"Europe/Berlin"`.
    Default: the machine's.
    """
    board: BoardConfig = field(default_factory=BoardConfig)
    capture: dict[str, Capture] = field(default_factory=dict)
    rule: tuple[Rule, ...] = ()
    action: dict[str, Action] = field(default_factory=dict)
    llm: Llm | None = None
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    governor: Governor = field(default_factory=Governor)
    executor: ExecutorConfig = field(default_factory=ExecutorConfig)
    worker: dict[str, WorkerConfig] = field(default_factory=dict)
    canary: dict[str, CanaryConfig] = field(default_factory=dict)
    swarm: SwarmConfig | None = None
    process: dict[str, ProcessConfig] = field(default_factory=dict)
    observer: ObserverConfig = field(default_factory=ObserverConfig)
    hive: HiveConfig | None = None
    mcp: McpConfig = field(default_factory=McpConfig)
    test: tuple[Test, ...] = ()


class Config(ConfigFile, frozen=True, kw_only=True):
    """A checked file, with what follows from where it is and from the environment."""

    state_dir: Path
    state_dir_given: bool
    governor_fields: tuple[str, ...]  # those that the file gives
    directory: Path
    path: Path | None
    secrets: Secrets
    app: Declaration

    @property
    def zone_name(self) -> str:
        return self.timezone or machine_zone_name()

    @property
    def zone(self) -> tzinfo:
        return zone_named(self.zone_name)

    def hide(self, text: str) -> str:
        """`text` without the values that came from the environment."""
        return self.secrets.hide(text)


def load(path: str | os.PathLike[str], meanwhile: Callable[[], object] = int) -> Config:
    """Read and check a file, or raise a ConfigError that names the file and the place in it.

    A Python file is run in another process, and `meanwhile` is called often until that ends.
    """
    absolute = Path(os.path.abspath(path))
    if absolute.suffix != ".py":
        with _reading(path):
            return parse(read_file(path).decode("utf-8-sig"), absolute.parent, absolute)
    from shoald.config._probe import probe

    try:
        declaration = probe(absolute, meanwhile)
    except OSError as error:
        raise ConfigError(str(error.filename or path), str(error.strerror)) from None
    except ConfigError as error:
        raise ConfigError(error.place or str(path), error.why) from None
    return of_app(declaration, absolute)


def read_document(path: Path) -> dict[str, Any]:
    """A TOML file's tables, unchecked. In an app's process, as they were when it was loaded."""
    with _reading(path):
        data = AppSource.installed.read(path) if AppSource.installed else read_file(path)
        return _read_toml(data.decode("utf-8-sig"))


def parse(text: str, directory: Path, path: Path | None = None) -> Config:
    """The config that `text` spells, with its paths taken from `directory`."""
    try:
        return _checked(_read_toml(text), Declaration(Path(os.path.abspath(directory))), path)
    except ConfigError as error:
        raise ConfigError(error.place, error.why + odd_spaces.hint(text, error)) from None


def rule_of(table: dict[str, Any], directory: Path) -> Rule:
    """The rule that one `[[rule]]` table spells. Only its fields' types are checked."""
    return Converter(directory).convert(table, Rule)


def of_app(app: Declaration, path: Path | None = None) -> Config:
    """The config that an `App` declares."""
    try:
        with app.rule_functions():
            return _checked(app.document, app, path)
    except ConfigError as error:
        raise app.locate(error) from None


@contextmanager
def _reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn whatever goes wrong into a ConfigError that names the file."""
    try:
        yield
    except OSError as error:
        raise ConfigError(str(path), str(error.strerror)) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(str(path), f"line {line} is not UTF-8: save the file as UTF-8") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error.place}".removesuffix(": "), error.why) from None


def _checked(document: dict[str, Any], app: Declaration, path: Path | None) -> Config:
    converter = Converter(app.directory, path)
    try:
        file = converter.convert(document, file_type(document))
        if file.llm and (variable := file.llm.api_key_env) and variable in os.environ:
            converter.variables[variable] = os.environ[variable]
        settings: dict[str, Any] = msgspec.structs.asdict(file) | {
            "state_dir": file.state_dir or _default_state_dir(file.name),
            "state_dir_given": file.state_dir is not None,
            "governor_fields": tuple(document.get("governor", ())),
            "directory": converter.directory,
            "path": path,
            "secrets": Secrets(converter.variables),
            "app": app,
        }
        config = Config(**settings)
        _check_timezone(config.timezone)
        for area in _AREAS:
            area.check(config)
        for place, part in ("observer", config.observer), ("hive", config.hive):
            if part:
                with within(place):
                    part.check()
    except ConfigError as error:
        raise ConfigError(error.place, Secrets(converter.variables).hide(error.why)) from None
    results = dict.fromkeys(key for action in config.action.values() for key in action.result_keys)
    board = msgspec.structs.replace(config.board, persist=(*config.board.persist, *results))
    return msgspec.structs.replace(config, board=board)


def file_type(document: Mapping[str, Any] | None = None) -> type[ConfigFile]:
    """ConfigFile with the kinds that `document` names, or else with all that are installed."""
    fields: list[tuple[str, Any, Any]] = []
    for table, registry in ("capture", CAPTURES), ("action", ACTIONS):
        if document is None:
            classes = [registry.load(kind) for kind in registry.names()]
        else:
            classes = _kinds.named_in(document, table, registry)
        any_kind: Any = reduce(operator.or_, classes or [registry.base])
        fields.append((table, dict[str, any_kind], field(default_factory=dict)))
    namespace = {"__doc__": ConfigFile.__doc__}
    found = msgspec.defstruct(
        ConfigFile.__name__, fields, bases=(ConfigFile,), kw_only=True, namespace=namespace
    )
    assert issubclass(found, ConfigFile)
    return found


def schema() -> dict[str, Any]:
    """The JSON schema of a config file."""
    found = msgspec.json.schema(file_type(), schema_hook=lambda _: {"type": "string"})
    _allow_units(found)
    root = found["$defs"].pop(ConfigFile.__name__)
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, **root, "$defs": found["$defs"]}


def _allow_units(node: object) -> None:
    """A duration or a size is a number once it is loaded, but it may be written as text."""
    if isinstance(node, dict):
        if "x-unit" in node:
            node["type"] = ["number", "string"]
        node = list(node.values())
    for each in node if isinstance(node, list) else ():
        _allow_units(each)


def _read_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ConfigError("", "is nested too deeply") from None
    except ValueError as error:
        where = re.fullmatch(r"(.*) \(at (.*)\)", str(error), re.DOTALL)
        why, place = where.groups() if where else (str(error), "")
        raise ConfigError(place, f"not TOML: {why[:1].lower()}{why[1:]}") from None


def _default_state_dir(name: str) -> Path:
    if from_systemd := os.environ.get("STATE_DIRECTORY"):
        return Path(from_systemd.split(":")[0])
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "shoal", name).absolute()


def _check_timezone(name: str | None) -> None:
    try:
        if name is not None:
            ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        hint = nearest(str(name), available_timezones()) or '; write one like "Europe/Berlin"'
        raise ConfigError("timezone", f'no zone is called "{name}"{hint}') from None

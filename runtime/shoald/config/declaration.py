"""What an `App` declares: the document that a TOML file would give, and the functions it names."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from shoal.decide import own_functions
from shoal.decide.policy import Signature
from shoald.config._digests import Digests
from shoald.config.app_source import AppSource
from shoald.fields import ConfigError
from shoald.process import user_code


@dataclass
class Declaration:
    """Without `code` it is plain data, which the supervisor can hold. A TOML config's is empty."""

    directory: Path
    document: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # by place, such as "garden.py:12"
    unfinished: dict[object, ConfigError] = field(default_factory=dict)  # unapplied decorators
    functions: dict[str, Signature] = field(default_factory=dict)  # for rules, by name
    # These are by the "module:function" that stands for each function in the document.
    code: dict[str, Callable[..., Any]] = field(default_factory=dict)
    lines: dict[str, set[tuple[str, int]]] = field(default_factory=dict)  # that declared it
    digests: dict[str, str] = field(default_factory=dict)
    approval_digests: dict[str, str] = field(default_factory=dict)  # without unrelated classes
    source: AppSource | None = None

    def locate(self, error: ConfigError) -> ConfigError:
        """The error, with the file and line that wrote its place."""
        ends = [len(error.place), *(m.start() for m in re.finditer(r"[.\[]", error.place)), 0]
        places = (error.place[:end] for end in sorted(ends, reverse=True))
        origin = next(self.origins[place] for place in places if place in self.origins)
        return ConfigError(f"{origin}: {error.place}".removesuffix(": "), error.why)

    def find(self, call: str) -> Callable[..., Any]:
        return self.code[call] if call in self.code else user_code.resolve(call, self.directory)

    def rule_functions(self) -> AbstractContextManager[None]:
        """A block in which expressions that call the app's functions can be parsed."""
        return own_functions.available(self.functions, self.find)

    def install(self) -> None:
        """Let this process resolve the app's calls. Its file runs when the first is needed."""
        if source := self.source:
            source.install()
            user_code.provide(self.digests, lambda: _declaration_in(source).code)

    def load_rule_functions(self) -> None:
        """Now, since an expression's time limit would cut the file's imports short."""
        for signature in self.functions.values():
            self.find(signature.call)


class Declarer:
    """The base of `App`, by which it is found among a file's globals."""

    _declaration: Declaration


def declared_in(source: AppSource) -> Declaration:
    """Run the file in this process, and return its app's declaration."""
    found, apps = _declaration_in(source), _apps_in(source)
    digests = Digests(source, apps)
    own_lines = {
        call: [line for file, line in lines if file == str(source.path)]
        for call, lines in found.lines.items()
    }
    by_call = {call: digests.of(lines) for call, lines in own_lines.items()}
    narrow = {call: digests.of(lines, all_classes=False) for call, lines in own_lines.items()}
    functions = {
        name: msgspec.structs.replace(signature, digest=by_call[signature.call])
        for name, signature in found.functions.items()
    }
    return replace(
        found, functions=functions, digests=by_call, approval_digests=narrow, source=source
    )


def _apps_in(source: AppSource) -> dict[str, Declaration]:
    values = source.run().items()
    return {name: each._declaration for name, each in values if issubclass(type(each), Declarer)}


def _declaration_in(source: AppSource) -> Declaration:
    apps = _apps_in(source)
    if "app" in apps or len(set(map(id, apps.values()))) == 1:
        return apps.get("app") or next(iter(apps.values()))
    if apps:
        raise ConfigError(source.path.name, f'has the apps {", ".join(apps)}: call one "app"')
    raise ConfigError(source.path.name, 'makes no App at its top level, as `app = App("x")` does')

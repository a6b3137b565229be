"""Finding a kind by its name: a file of Shoal's, or an entry point of another package."""

import pkgutil
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Generic, TypeVar

from shoald.fields import ConfigError
from shoald.kinds import action, capture

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

Kind = TypeVar("Kind", capture.Capture, action.Action)


class Registry(Generic[Kind]):
    """A kind is imported only when it is asked for, so a broken one harms no other config."""

    def __init__(self, base: type[Kind], group: str) -> None:
        self.base: type[Kind] = base
        self._group = group
        self._package = base.__module__.rpartition(".")[0]
        files = pkgutil.iter_modules(import_module(self._package).__path__)
        self.built_in = [file.name for file in files if not file.name.startswith("_")]

    def __contains__(self, name: object) -> bool:
        return name in self.built_in or name in self._installed

    def names(self) -> list[str]:
        return sorted({*self.built_in, *self._installed}, key=lambda name: (len(name), name))

    def load(self, name: str) -> type[Kind]:
        if name in self.built_in:
            source = f"{self._package}.{name}"
            candidates = list(vars(import_module(source)).values())
        else:
            source = self._installed[name].value
            try:
                candidates = [self._installed[name].load()]
            except Exception as error:  # importing runs another package's code
                why = f'the kind "{name}" cannot be loaded from {source}: {error!r}'
                raise ConfigError("kind", why) from error
        for each in candidates:
            is_kind = isinstance(each, type) and issubclass(each, self.base)
            if is_kind and each.__struct_config__.tag == name:
                kind: type[Kind] = each
                return kind
        why = f'{source} must be a subclass of {self.base.__name__} with tag="{name}"'
        raise ConfigError("kind", why)

    @cached_property
    def _installed(self) -> dict[str, "EntryPoint"]:
        from importlib.metadata import entry_points  # slow, and most configs never need it

        return {point.name: point for point in entry_points(group=self._group)}


CAPTURES = Registry(capture.Capture, "shoal.captures")
ACTIONS = Registry(action.Action, "shoal.actions")

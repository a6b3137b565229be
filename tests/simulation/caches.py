"""Keeps the results of the product's pure functions from one history to the next.

Each process, and each backtest, would otherwise parse the same few texts again.
"""

import ast
from functools import cache, lru_cache
from pathlib import PurePath

import msgspec.inspect

from shoal.board import _contracts
from shoal.decide.expression import Expression
from shoal.decide.template import Template
from shoal.tasks.keys import Keys


def install():
    for immutable in Expression, Template, Keys:
        _build_once(immutable)
    PurePath.__truediv__ = lru_cache(4096)(PurePath.__truediv__)
    PurePath.parent = property(lru_cache(4096)(PurePath.parent.fget))
    PurePath.as_uri = cache(PurePath.as_uri)
    ast.unparse = cache(ast.unparse)
    _contracts._specificity = cache(_contracts._specificity)
    msgspec.inspect.type_info = cache(msgspec.inspect.type_info)
    defstruct, structs = msgspec.defstruct, {}

    def same_struct(name, fields, **options):
        """So that `type_info` meets the same class for each config with the same kinds."""
        key = name, tuple(field[:2] for field in fields)
        if key not in structs:
            structs[key] = defstruct(name, fields, **options)
        return structs[key]

    msgspec.defstruct = same_struct


def _build_once(cls):
    build = cls.__init__

    @cache
    def attributes(*arguments, **options):
        build(first := object.__new__(cls), *arguments, **options)
        return vars(first)

    def share(self, *arguments, **options):
        self.__dict__ = attributes(*arguments, **options)

    cls.__init__ = share

"""Optional dependencies."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from shoal.errors import ShoalError


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an extra, so that a missing one says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        command = shlex.join([sys.executable, "-m", "pip", "install", *_packages_of(extra)])
        why = f'{error.name} is not installed, which the extra "{extra}" brings'
        raise ShoalError(f"{why}: run {command}") from None


def _packages_of(extra: str) -> list[str]:
    """Users are told these, since asking PyPI for "shoal[extra]" fetches another project."""
    from importlib.metadata import requires

    parts = (requirement.partition("; ") for requirement in requires("shoal") or ())
    return [package for package, _, marker in parts if marker == f'extra == "{extra}"']

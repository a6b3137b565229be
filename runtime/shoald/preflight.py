"""What this machine lacks for a config: programs, modules, extras and files.

These are warnings, not errors: a file may be checked on one machine and run on another, and a log
may be created later. They matter most for an action, which may not run for months.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from shoal.board.segment import stand_ins
from shoal.errors import ShoalError
from shoald.config.executor import WorkerConfig
from shoald.pipeline import Pipeline
from shoald.process.user_code import resolve_handler


@contextmanager
def trial_imports(board: str) -> Iterator[None]:
    """Modules imported meanwhile find SHOAL_BOARD as under the daemon, and make no board."""
    before = os.environ.get("SHOAL_BOARD")
    os.environ["SHOAL_BOARD"] = board
    try:
        with stand_ins():
            yield
    finally:
        del os.environ["SHOAL_BOARD"]
        if before is not None:
            os.environ["SHOAL_BOARD"] = before


def warnings(pipeline: Pipeline) -> list[str]:
    """One line for each, with its place. This imports the config's Python modules."""
    config, directory, found = pipeline.config, pipeline.config.directory, []
    with trial_imports(config.name):
        for place, part in pipeline.parts.items():
            try:
                found += [f"{place}: {why}" for why in part.needs(directory).missing(directory)]
                found += [f"{place}: {why}" for why in part.warnings(directory, config.zone)]
                for call in part.handlers.values() if isinstance(part, WorkerConfig) else ():
                    resolve_handler(call, directory, config.name, config.hive is not None)
            except ShoalError as error:
                found.append(f"{place}: {error}")
    return found

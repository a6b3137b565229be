"""Play seeded histories, and print those that fail. Each line of progress says how to go on."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_SHIM_VARIABLE = "SHOAL_SIMULATION_CLOCK"
# A history runs much code once, and so waits mostly for memory. Huge pages save about a fifth.
_ALLOCATOR = {
    "PYTHONMALLOC": "malloc",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=2000"
    ":glibc.malloc.top_pad=67108864",
}


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("--histories", type=int, default=1, metavar="N", help="default: 1")
    parser.add_argument("--from", type=int, default=0, dest="first", metavar="SEED")
    parser.add_argument(
        "--explain", type=int, default=1, metavar="N", help="shrink N seeds of each kind of fault"
    )
    parser.add_argument(
        "--regressions", action="store_true", help="play the histories in regressions.py instead"
    )
    options = parser.parse_args()
    _preload_virtual_clock()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up

    from tests.simulation.histories import history_of
    from tests.simulation.regressions import REGRESSIONS
    from tests.simulation.runner import Run

    if options.regressions:
        return not Run(REGRESSIONS.get, options.explain).play(list(REGRESSIONS))
    seeds = range(options.first, options.first + options.histories)
    return not Run(history_of, options.explain).play(seeds)


def _preload_virtual_clock():
    """The first call starts this program again, and the second returns."""
    if _SHIM_VARIABLE in os.environ:
        os.unlink(os.environ.pop(_SHIM_VARIABLE))
        del os.environ["LD_PRELOAD"]
        return
    _, shim = tempfile.mkstemp(".so")
    source = Path(__file__).with_name("clock.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", shim], check=True)
    settings = {"LD_PRELOAD": shim, _SHIM_VARIABLE: shim, "PYTHONHASHSEED": "0"}
    os.execve(sys.executable, sys.orig_argv, os.environ | _ALLOCATOR | settings)


if __name__ == "__main__":
    sys.exit(main())

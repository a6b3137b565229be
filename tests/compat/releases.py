"""Each released Shoal, built from the git history, and the means to run it beside the present one.

`python -m tests.compat.releases` builds them ahead of the tests. They are kept in build/releases,
or in the directory that SHOAL_TEST_RELEASES names.
"""

import fcntl
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.daemon import harness

RELEASES = ["e75634e"]  # A new release adds its commit here.

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("SHOAL_TEST_RELEASES") or ROOT / "build/releases").resolve()


class Version:
    """The Shoal in a source tree. It runs on this interpreter, and with its packages."""

    def __init__(self, tree):
        self.tree = tree

    def start(self, *arguments, env=None, **options):
        """Start Python."""
        inherited = {
            k: v for k, v in os.environ.items() if k not in ("SHOAL_BOARD", "NOTIFY_SOCKET")
        }
        if self.tree != ROOT:
            inherited["PYTHONPATH"] = f"{self.tree}/src:{self.tree}/runtime"
        command = [sys.executable, *map(str, arguments)]
        return subprocess.Popen(command, env=inherited | (env or {}), text=True, **options)

    def python(self, *arguments, **options):
        """Run Python to a good end, and return what it printed."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with self.start(*arguments, **pipes, **options) as process:
            try:
                output, errors = process.communicate(timeout=100)
            finally:
                process.kill()
        assert process.returncode == 0, f"{arguments} in {self.tree}:\n{output}{errors}"
        return output

    def shoal(self, *arguments, **options):
        if self.tree != ROOT:
            return self.python("-m", "shoald", *arguments, **options)
        result = harness.shoal(*arguments, **options)
        assert result.returncode == 0, f"{arguments}:\n{result.stdout}{result.stderr}"
        return result.stdout

    def json(self, *arguments):
        return json.loads(self.shoal(*arguments, "--json"))


PRESENT = Version(ROOT)


def is_in_history(commit):
    command = ["git", "-C", ROOT, "cat-file", "-e", f"{commit}^{{commit}}"]
    return bool(shutil.which("git")) and not subprocess.run(command, capture_output=True).returncode


def tree_of(commit):
    return CACHE / f"{commit}-{sys.implementation.cache_tag}"


def is_built(commit):
    return (tree_of(commit) / "built").exists()


def _unoptimised():
    """A compiler that ends each command with -O0, so that it overrides the release's own flags."""
    compiler = os.environ.get("CC") or sysconfig.get_config_var("CC")
    return {"CC": shlex.join(["sh", "-c", f'exec {compiler} "$@" -O0 -g0 -fno-lto', "sh"])}


def build(commit):
    """The release, built unless it has been. Any number of processes may ask at once."""
    release = Version(tree_of(commit))
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{release.tree}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_built(commit):
            shutil.rmtree(release.tree, ignore_errors=True)  # what an interrupted build left
            release.tree.mkdir()
            archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
            subprocess.run(["tar", "-x", "-C", release.tree], input=archive, check=True)
            setup = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
            subprocess.run(setup, cwd=release.tree, env=os.environ | _unoptimised(), check=True)
            release.python("-m", "compileall", "-q", "src", "runtime", cwd=release.tree)
            (release.tree / "built").touch()
    return release


if __name__ == "__main__":
    for commit in filter(is_in_history, RELEASES):
        build(commit)

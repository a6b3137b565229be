"""The C kernels alone: under sanitizers, on aarch64, and broken on purpose."""

import subprocess
from pathlib import Path

import pytest

from shoal.swarm import KERNELS
from tests.support import CC, program, sanitizers

HERE = Path(__file__).parent
CORE = HERE.parents[1] / "cext" / "swarm"
FLAGS = ["-std=gnu11", "-pthread", f"-I{CORE}"]


def flock(directory, *arguments, compiler=CC, runner=()):
    subprocess.run([compiler, *FLAGS, *arguments, "-lm", "-o", directory / "flock"], check=True)
    return subprocess.run([*runner, directory / "flock"], capture_output=True, text=True)


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """The flags and the object files of all but the grid. The kernels are slow to compile."""
    folder = tmp_path_factory.mktemp("objects")
    flags = sanitizers(folder)
    for arguments in (["-O2", HERE / "flock.c"], set(CORE.glob("*.c")) - {CORE / "grid.c"}):
        subprocess.run([CC, *FLAGS, *flags, "-c", *arguments], cwd=folder, check=True)
    return [*flags, *folder.glob("*.o")]


def test_sanitizers_find_nothing(tmp_path, sanitized):
    result = flock(tmp_path, *sanitized, CORE / "grid.c")
    assert (result.returncode, result.stderr) == (0, "")
    assert (*result.stdout.split(), "scalar") == KERNELS


def test_a_grid_that_misses_a_row_is_caught(tmp_path, sanitized):
    sound, grid = (CORE / "grid.c").read_text(), tmp_path / "grid.c"
    grid.write_text(sound.replace("scene.rows[1] = scene.rows[0]", "(void)0"))
    assert "neighbours" in flock(tmp_path, *sanitized, grid).stderr


def test_the_portable_kernel_works_on_aarch64(tmp_path):
    compiler, runner = program("aarch64-linux-gnu-gcc"), [program("qemu-aarch64")]
    sources = [HERE / "flock.c", *CORE.glob("*.c")]
    result = flock(tmp_path, "-O3", "-static", *sources, compiler=compiler, runner=runner)
    assert (result.returncode, result.stdout) == (0, "portable\n"), result.stderr

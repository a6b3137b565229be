"""The C core alone: killed and paused at every step, under sanitizers, and broken on purpose."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.support import CC, program, sanitizers

HERE = Path(__file__).parent
CORE = HERE.parents[2] / "cext" / "board"
SCRIPTS = re.findall(r'^    \{"(\w+)",', (HERE / "crash.c").read_text(), re.MULTILINE)
POINTS = {
    point for path in CORE.glob("*.c") for point in re.findall(r'STEP\("(.+?)"\)', path.read_text())
}


def compile_in(directory, *arguments, compiler=CC):
    command = [compiler, "-std=gnu11", "-pthread", f"-I{CORE}", *arguments]
    subprocess.run(command, cwd=directory, check=True)


def build(name, directory, *flags, compiler=CC):
    sources = [HERE / f"{name}.c", *CORE.glob("*.c")]
    compile_in(directory, *flags, *sources, "-o", name, compiler=compiler)
    return directory / name


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def test_a_process_killed_or_paused_at_any_step_harms_nobody(tmp_path):
    crash = build("crash", tmp_path, "-O2", "-DBOARD_CRASH_POINTS", "-Wall", "-Werror")
    stops = set()
    for script in SCRIPTS:
        result = run(crash, script, "twice")
        assert result.returncode == 0, f"{script}: {result.stderr}"
        stops.update(result.stdout.splitlines())
    assert stops == {f"{how} {point}" for how in ("killed", "paused") for point in POINTS}


EXERCISES = pytest.mark.parametrize(
    ("name", "flags", "arguments"),
    [("threads", [], []), ("crash", ["-DBOARD_CRASH_POINTS"], ["commit", "once"])],
)


@EXERCISES
def test_sanitizers_find_nothing(tmp_path, name, flags, arguments):
    result = run(build(name, tmp_path, *sanitizers(tmp_path), *flags), *arguments)
    assert result.returncode == 0, result.stderr


@EXERCISES
def test_the_core_works_on_aarch64(tmp_path, name, flags, arguments):
    compiler = program("aarch64-linux-gnu-gcc")
    built = build(name, tmp_path, "-O2", "-static", *flags, compiler=compiler)
    result = run(program("qemu-aarch64"), built, *arguments)
    assert result.returncode == 0, result.stderr


BREAKAGES = {
    "no staging": ("commit", "write.c", "relaxed) | 1, release)", "relaxed), release)"),
    "hasty slot reuse": ("commit", "participant.c", "LOAD(slot->committing, acquire)", "0"),
    "no repair": ("commit", "latch.c", "cells_repair(board, entry);", ""),
    "no heap rebuild": ("large", "latch.c", "heap_rebuild(board);", ""),
    "no index rebuild": ("churn", "latch.c", "keys_rebuild(board);", ""),
    "pins ignored": ("large", "heap.c", "&& is_pinned(board, ref)", "&& 0"),
    "lost blocks kept": ("large", "tidy.c", "free_if_lost(board, ref, holder);", ";"),
    "no second look": ("readers", "read.c", "if (still_holds(sight, ref, out->version))", "if (1)"),
    "the paused taken for dead": ("set", "latch.c", "&& board_is_alive(board, holder)", "&& 0"),
}  # fmt: skip


@pytest.fixture(scope="module")
def sound_objects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objects")
    compile_in(folder, "-DBOARD_CRASH_POINTS", "-c", HERE / "crash.c", *CORE.glob("*.c"))
    return list(folder.glob("*.o"))


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_protocol_is_caught(tmp_path, sound_objects, breakage):
    script, file, sound, broken = BREAKAGES[breakage]
    source = (CORE / file).read_text()
    assert source.count(sound) == 1
    (tmp_path / file).write_text(source.replace(sound, broken))
    others = [path for path in sound_objects if path.stem != Path(file).stem]
    compile_in(tmp_path, "-DBOARD_CRASH_POINTS", file, *others, "-o", "crash")
    assert run(tmp_path / "crash", script, "once").returncode != 0

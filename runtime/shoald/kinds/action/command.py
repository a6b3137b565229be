"""`command`: run a program, never through a shell. The record is on its standard input."""

import os
import select
import shlex
import subprocess
from pathlib import Path

from shoal.errors import ShoalError
from shoal.tasks import Permanent
from shoald.fields import Argv, ConfigError
from shoald.kinds.action._base import KEPT_OUTPUT, Action, ActionInput, Attempts, Invocation
from shoald.kinds.action._injection import program_index, would_be_run
from shoald.needs import Needs
from shoald.process import lineage, linux

_EVIDENCE = 32768, 32768  # bytes of its start and end that are kept, for the prompt to cut further
_DISCARD_INPUT = "exec 3<&0; cat <&3 >/dev/null 2>&1 &"


class CommandAction(Action, frozen=True, kw_only=True, tag="command"):
    """Runs a program, without a shell.

    The program runs in the config's directory, with the record as JSON on its standard input. Any
    status but 0 fails the attempt, and it is not run again unless you raise `attempts`. The task's
    result holds the last 4 KiB of its output.

    Captured text stays text:

    - A template fills exactly one argument, whatever it holds.
    - If a filled argument would begin with `-`, the task fails and nothing runs. Put `"--"` earlier
      in `argv`, or join the value to its option, as in `"--text={message}"`.
    - The config is refused if a template is the program, the code for a shell or a common
      interpreter, or an argument of `ssh`. Pass it to a fixed script instead, as in
      `["sh", "-c", 'echo "$1" | wall', "--", "{message}"]`. Shoal cannot know what every other
      program does with its arguments.
    """

    attempts: Attempts = 1
    argv: Argv
    """The program and its arguments, each of which is a template."""
    detach: bool = False
    """It means to leave something running, such as a service.

    What it leaves then outlives reloads and the daemon itself, though under systemd it ends with
    the unit. Without `detach`, whatever a command or a function leaves is named in the log, and
    runs until the executor next stops or reloads. Either way its output is discarded, and no other
    task's timeout touches it.
    """

    def check(self) -> None:
        """Refuse the usual ways in which a filled argument would be run, and not just read."""
        compiled = self.compile_templates()
        for index in would_be_run(self.argv):
            if compiled[self.argv[index]].keys:
                raise ConfigError(
                    f"argv[{index}]",
                    "a template here would let captured text be run as a command: pass it to a "
                    'fixed script, as in ["sh", "-c", "echo \\"$1\\"", "--", "{message}"]',
                )

    def templates(self) -> dict[str, str]:
        return {f"argv[{index}]": text for index, text in enumerate(self.argv)}

    def needs(self, directory: Path) -> Needs:
        return Needs.to_run(self.argv)

    def describe(self, given: ActionInput) -> str:
        return f"run: {shlex.join(_arguments(self, given))}"

    def perform(self, run: Invocation) -> dict[str, object]:
        """The executor enforces the timeout, on the program and all that it starts."""
        with lineage.marking(is_detached=self.detach):
            return self._run(_arguments(self, run), run)

    def _run(self, argv: list[str], run: Invocation) -> dict[str, object]:
        # In memory, since the command may be the one that frees a full disk.
        with linux.memory_file("record") as record:
            record.write(run.json_line())
            record.seek(0)
            try:
                process = subprocess.Popen(
                    argv,
                    stdin=record,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    cwd=run.context.directory,
                    start_new_session=self.detach,
                )
            except OSError as error:
                raise ShoalError(
                    run.context.hide(f"cannot run {argv[0]}: {error.strerror}")
                ) from None
        with process:
            printed = _read_output(process, *(_EVIDENCE if run.is_evidence else (0, KEPT_OUTPUT)))
            output = run.context.hide(printed.decode(errors="replace").strip())
            _discard_later_output(process)
        run.output = output or None
        if process.returncode:
            last_line = "".join(f": {line}" for line in output.splitlines()[-1:])
            raise ShoalError(f"{self.argv[0]} ended with status {process.returncode}{last_line}")
        return {"exit": 0, "output": output}


def _arguments(spec: CommandAction, run: ActionInput) -> list[str]:
    argv: list[str] = []
    program = program_index(spec.argv)
    for index, text in enumerate(spec.argv):
        argument = run.fill(text).replace("\0", "\ufffd")
        names_option = text.lstrip("-").startswith("{")
        if argument.startswith("-") and names_option and "--" not in spec.argv[program:index]:
            raise Permanent(
                f"argv[{index}] would be {argument[:40]!r}, and pass for an option: "
                'put "--" before it, or join it to its option as in "--text={message}"'
            )
        argv.append(argument)
    return argv


def _read_output(process: subprocess.Popen[bytes], first: int, last: int) -> bytes:
    """Read until the program exits, even if something that it left running holds the pipe.

    Returns that many of the first and the last bytes.
    """
    assert process.stdout is not None
    poll = select.poll()
    poll.register(process.stdout, select.POLLIN)
    output = b""
    while True:
        has_exited = process.poll() is not None
        if poll.poll(0 if has_exited else 100):
            block = os.read(process.stdout.fileno(), 1 << 16)
            output += block
            if len(output) > first + last:
                output = output[:first] + b"\n...\n" * bool(first) + output[-last:]
            has_exited |= not block
        if has_exited:
            return output


def _discard_later_output(process: subprocess.Popen[bytes]) -> None:
    """What the program left running would die of SIGPIPE if it printed with no reader."""
    assert process.stdout is not None
    poll = select.poll()
    poll.register(process.stdout, select.POLLHUP)
    if not poll.poll(0):
        with lineage.marking(is_detached=True):  # the reader ends when the last writer does
            argv = ["/bin/sh", "-c", _DISCARD_INPUT]
            subprocess.run(argv, stdin=process.stdout, start_new_session=True, check=False)

"""Checks of what the captures wrote, against what their sources were given."""

from collections import Counter

from tests.simulation.oracle.evidence import Fault


def faults(evidence):
    yield from _check_log(evidence)
    yield from _check_mqtt(evidence)


def _check_log(evidence):
    trace = evidence.trace
    read = [(each.at, each.values["log"]) for each in trace.inputs if "log" in each.values]
    boots = [each.on for each in trace.reboots]
    # "Repeats": a line may come again after a reboot, and not otherwise.
    counts = Counter((sum(on <= at for on in boots), line) for at, line in read)
    if twice := [line for (_, line), count in counts.items() if count > 1]:
        yield Fault("a line was read twice", str(twice))
    lines = list(dict.fromkeys(line for _, line in read))
    if strange := [line for line in lines if line not in trace.lines]:
        yield Fault("a line was invented", str(strange))
    elif lost := [line for line in trace.lines if line not in lines]:
        yield Fault("a line was lost", str(lost))
    elif lines != trace.lines and not _may_be_reversed(evidence, lines):
        yield Fault("lines came out of order", str(lines))


def _may_be_reversed(evidence, lines):
    """Whether only times could tell which way the first rotations count ("Clock steps")."""
    trace = evidence.trace
    if not (evidence.setup.log_naming.startswith("app.log.") and trace.times("step_clock")):
        return False
    in_order = next(index for index, line in enumerate(lines) if line != trace.lines[index])
    return in_order <= (trace.lines_before_rotation or 0) or bool(trace.reboots)


def _check_mqtt(evidence):
    for at, value, payload in evidence.trace.mishandled:
        kind = "a message was lost" if payload else "an empty retained message left its key"
        yield Fault(kind, f"at {at:.3f}, m.x is {value!r} after {payload!r}")
    boots = [each.on for each in evidence.trace.reboots]
    for each in evidence.stale:
        boot = max((on for on in boots if on <= each.at), default=0.0)
        if any(boot <= i.at < each.at and "m.x" in i.values for i in evidence.trace.inputs):
            yield Fault(
                "an old retained value was written again", f"at {each.at:.3f}: {each.values}"
            )

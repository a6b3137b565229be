"""Judges a trace: the notices are those of a backtest, and some promises hold whatever happens.

A rule is compared notice by notice until one of the manual's differences applies to it.
"""

from dataclasses import replace

from tests.simulation.oracle import captures, delivery, notices
from tests.simulation.oracle.allowances import allowances
from tests.simulation.oracle.evidence import Evidence, Fault

_ROUNDING = 2**-22  # seconds between two Unix times that are neighbours as floats


def either_way(trace):
    """The trace, and then with each input that ties with the edge of a window on either side of it.

    A capture that polls may write exactly whole seconds apart, to within a float's rounding.
    """
    yield trace
    for place, later in enumerate(inputs := trace.inputs):
        gaps = (later.at - earlier.at for earlier in inputs[:place])
        if any(round(gap) and abs(gap - round(gap)) < _ROUNDING for gap in gaps):
            for nudge in 2 * _ROUNDING, -2 * _ROUNDING:
                nudged = later._replace(at=later.at + nudge)
                yield replace(trace, inputs=[*inputs[:place], nudged, *inputs[place + 1 :]])


class Oracle:
    def __init__(self, setup, folder, trace):
        self._evidence = Evidence(setup, folder, trace)
        self.allowed = allowances(self._evidence)

    def faults(self):
        evidence, trace = self._evidence, self._evidence.trace
        for name, error in trace.crashes:
            yield Fault(f"a process crashed: {type(error).__name__}", f"{name}: {error}")
        if evidence.damaged and not any("decide.db" in a["message"] for a in trace.alerts):
            yield Fault("a damaged file raised no alert", "decide.db")
        yield from captures.faults(evidence)
        yield from notices.faults(evidence, self.allowed)
        yield from delivery.faults(evidence)

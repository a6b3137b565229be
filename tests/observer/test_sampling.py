"""What the observer's threads keep between requests: it stays true, and stays bounded."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas
import pytest

from shoal.decide.rule import Rule
from shoald.observer import _main_thread, _server
from shoald.observer._api import Api
from shoald.observer._key_listing import KeyListing
from shoald.observer._rule_inputs import RuleInputs
from shoald.queries import cache
from tests.support import eventually


@dataclass
class Part:
    shape: object
    notes: str = "x" * 300


def previews(listing):
    return [row["preview"] for row in listing.page("*", None, False, 0, 100)["keys"]]


@pytest.mark.parametrize("value", [Part("round"), Part(3), pandas.DataFrame(np.zeros((20, 20)))])
def test_not_everything_with_a_shape_is_an_array(board, value):
    """The observer has an app's classes and libraries once it has tried the app's functions."""
    board.set("thing", value)
    listing = KeyListing(board)
    assert previews(listing)[0].startswith("{") and listing.images(12) == ([], 0)


def test_a_preview_follows_an_array_that_keeps_its_size(board):
    listing = KeyListing(board)
    for shape, dtype, images in ((200, 300), "int8", 0), ((300, 200), "uint8", 1):
        board.set("cam", np.zeros(shape, dtype))
        assert previews(listing) == [f"{dtype} array {shape}"]
        assert listing.images(12)[1] == images
        listing._images.forget()


def test_a_chart_has_the_zero_that_fired_its_rule(board):
    inputs, rule = RuleInputs(board), Rule(name="dry", when="level == 0", action="page")
    board.set("level", 5)
    inputs._follow("level")
    inputs.sample()
    [series] = inputs.series(rule, ["level"], [(1.0, {"level": 0})])
    assert [value for _, value in series["points"]] == [0, 5]


def test_a_scan_that_a_change_overtook_is_not_reused(monkeypatch):
    monkeypatch.setattr(cache, "CHEAP_SECONDS", -1)
    state = ["ready"]

    def scan():
        seen = state[0]
        if seen == "ready":
            state[0] = "cancelled"
            scanned.forget()  # as another request's thread would
        return seen

    scanned = cache.CachedScan(scan, share=1e-12)
    assert [scanned(), scanned()] == ["ready", "cancelled"]


def test_the_main_thread_skips_a_call_that_was_given_up(monkeypatch):
    monkeypatch.setattr(_main_thread, "PATIENCE_SECONDS", 0)
    main, made = _main_thread.MainThread(), []
    with pytest.raises(TimeoutError) as raised:
        main.call(lambda: made.append("late"))
    main.serve(0)
    assert not made and "busy" in str(raised.value)
    monkeypatch.undo()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(main.call, threading.get_ident)
        main.serve(10)
    assert answer.result() == threading.get_ident()


def test_a_sample_that_times_out_stops_nothing(observe, monkeypatch):
    """A read of several keys can, while a writer is paused."""
    monkeypatch.setattr(_server, "SAMPLE_SECONDS", 0.01)
    api, tries = observe(), []

    def time_out(self):
        tries.append(self)
        raise TimeoutError

    monkeypatch.setattr(Api, "sample", time_out)
    eventually(lambda: len(tries) > 1 or api.context.stopping.is_set())
    assert not api.context.stopping.is_set() and api.get("/api/trends")

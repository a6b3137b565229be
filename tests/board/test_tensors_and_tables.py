"""torch, Arrow and pandas. One test for each, so that few test processes pay for the imports."""

import os
import subprocess
import sys
from dataclasses import dataclass
from importlib import import_module

import numpy as np
import pytest

from shoal import Blackboard
from shoal.board import decode, encode, to_json
from tests.board.conformance.conftest import redis_url  # noqa: F401


@pytest.fixture
def boards(board_name, redis_url):  # noqa: F811
    with (
        Blackboard(board_name) as shared,
        Blackboard.from_config({"backend": "redis", "name": board_name, "url": redis_url}) as redis,
    ):
        yield shared, redis


def round_trips(boards, value):
    """It as each board gives it back, and after a process without its library has forwarded it."""
    for board in boards:
        board.set("key", value)
        yield board.get("key")
    plain = decode(encode(value), opaque=True)
    to_json(plain)
    yield decode(encode(plain))


def mapping_of(address):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(part, 16) for part in line.split()[0].split("-"))
            if start <= address < end:
                return line


def test_torch_tensors_cross_without_a_copy_and_are_safe_to_write_to(boards):
    torch = import_module("torch") if os.environ.get("CI") else pytest.importorskip("torch")
    grid = torch.arange(6000.0).reshape(60, 100)
    tensors = [grid, grid.T, grid[::2, ::3], grid.bfloat16()[:, ::2], grid > 9, grid[0, 0]]
    for tensor in [*tensors, (grid * 1j).conj(), grid[:0], torch.nn.Parameter(grid)]:
        for found in round_trips(boards, tensor):
            torch.testing.assert_close(found, tensor, rtol=0, atol=0)
            assert (type(found), found.requires_grad) == (type(tensor), tensor.requires_grad)
    with pytest.raises(TypeError, match="dense CPU"):
        boards[0].set("key", grid.to_sparse())

    for board in boards:
        for value in grid, grid.numpy():
            board.set("key", value)
            assert board.get("key", type=torch.Tensor).div_(2)[0, 1] == 0.5
            assert board.get("key")[0, 1] == 1

    board, model, twin = boards[0], torch.nn.Linear(100, 100), torch.nn.Linear(100, 100)
    board.set("weights", model.state_dict())
    twin.load_state_dict(board.get("weights"), assign=True)
    assert board.name in mapping_of(twin.weight.data_ptr())
    for _ in range(5):
        board.set("weights", np.zeros(10_100, "float32"))
    assert torch.equal(twin(grid), model(grid))


def test_tables_come_back_equal_and_their_numbers_are_not_copied(boards):
    import pandas as pd
    import pyarrow as pa

    columns = {
        "n": [1, 2, 3],
        "text": ["a", "é", ""],
        "gaps": [1.5, None, 2],
        "deep": [[1], [], None],
    }
    table = pa.table(columns, metadata={"a": "b"})
    tables = [table, table[1:], table[:0], pa.concat_tables([table, table]), table.to_batches()[0]]
    for value in tables:
        for found in round_trips(boards, value):
            assert found.equals(value, check_metadata=True)

    times = pd.date_range("2026-01-01", periods=3, tz="Europe/Berlin")
    frame = pd.DataFrame(
        columns
        | {"when": times, "kind": pd.Categorical(["a", None, "b"]), 7: ["a", 1, None]}
        | {"some": pd.array([1, None, 2], "Int8"), "arrow": pd.array([1, None, 2], "int8[pyarrow]")}
    )
    for value in frame, frame.set_index(times), frame.set_index(["n", "text"]), frame[:0]:
        for found in round_trips(boards, value):
            pd.testing.assert_frame_equal(found, value)
    for found in round_trips(boards, frame["when"]):
        pd.testing.assert_series_equal(found, frame["when"])
    assert decode(encode(frame), opaque=True)["kind"] == ["a", None, "b"]

    board, large = boards[0], {"x": np.arange(9000.0)}
    board.set("key", [pa.table(large), pd.DataFrame(large)])
    table, frame = board.get("key")
    assert board.name in mapping_of(table["x"].chunk(0).buffers()[1].address)
    assert board.name in mapping_of(frame["x"].values.ctypes.data)

    program = f"""if True:
        import sys, shoal
        assert [t["x"][5] for t in shoal.Blackboard({board.name!r}).get("key")] == [5, 5]
        assert not {{"pandas", "pyarrow", "torch", "pydantic"}} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", program], check=True)


@dataclass
class Shot:
    pixels: np.ndarray
    number: int


def test_a_wrapped_loan_is_read_where_it_was_written(boards):
    board = boards[0]

    def offset(array):
        return array.ctypes.data - int(mapping_of(array.ctypes.data).split("-")[0], 16)

    with board.loan("cam", (200, 200), wrap=lambda pixels: Shot(pixels, 1)) as out:
        written = offset(out)
    assert offset(board.get("cam", type=Shot).pixels) == written

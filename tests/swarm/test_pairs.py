import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.spatial import cKDTree

from shoal.swarm import KERNELS, Swarm, _pairs, pairs

both_dimensions = pytest.mark.parametrize("dimensions", [2, 3])


def assert_exact(points, radius, world=None):
    """Every kernel finds cKDTree's pairs, each once, and all in one order."""
    expected = cKDTree(points, boxsize=world).query_pairs(radius, output_type="ndarray")
    i, j = pairs(points, radius, world, threads=3)
    assert_array_equal(np.sort(i * len(points) + j), np.sort(expected @ [len(points), 1]))
    for kernel in KERNELS[:-1]:
        assert_array_equal(pairs(points, radius, world, threads=1, kernel=kernel), (i, j))
    return len(i)


@both_dimensions
@pytest.mark.parametrize("world", [None, 1.0, (1.0, 3.0, 1.01)], ids=str)
@pytest.mark.parametrize("clustered", [False, True])
def test_many_points_give_the_trees_pairs(dimensions, world, clustered):
    random = np.random.default_rng(1)
    points = random.random((9000, dimensions))
    if clustered:
        points = (points[random.integers(9, size=9000)].round(1) + (points - 0.5) * 0.08) % 1
    radius = {2: 0.02, 3: 0.07}[dimensions] / (5 if clustered else 1)
    assert (
        assert_exact(points, radius, world[:dimensions] if type(world) is tuple else world) > 9000
    )


@both_dimensions
@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize("spacing", [1.0, 0.1, 1 / 3])
@pytest.mark.parametrize("squared", [1, 2, 5, 9, 25])
def test_ties_at_the_radius_fall_as_they_do_for_the_tree(dimensions, wraps, spacing, squared):
    lattice = np.array(list(itertools.product(range(8), repeat=dimensions))) * spacing
    assert assert_exact(lattice, np.sqrt(squared) * spacing, 8 * spacing if wraps else None)


@both_dimensions
def test_points_a_rounding_error_from_the_radius_are_judged_in_float64(dimensions):
    random = np.random.default_rng(2)
    centres, ways = random.random((2, 2000, dimensions))
    ends = centres + 0.013 * ways / np.linalg.norm(ways, axis=1, keepdims=True)
    assert assert_exact(np.vstack([centres, ends]), 0.013) > 500


@settings(max_examples=150)
@given(
    count=st.integers(1, 120),
    sides=st.lists(st.sampled_from([0.3, 1.0, 2.01, 7.0, 1e4]), min_size=2, max_size=3),
    radius=st.sampled_from([0, 0.15, 0.49, 0.5, 1.0, 3.0, 1e5, np.inf]),
    wraps=st.booleans(),
)
def test_any_proportions_give_the_trees_pairs(count, sides, radius, wraps):
    random = np.random.default_rng(count)
    points = random.uniform(-2, 2, (count, len(sides))) % sides
    points[: count // 4] = points[-1]
    assert_exact(points, radius, sides if wraps else None)


@both_dimensions
@pytest.mark.parametrize("far", [1e6, 1e12, 1e15, 1e100])
def test_far_flung_groups_lose_no_pair(dimensions, far):
    random = np.random.default_rng(3)
    centres = random.uniform(-far, far, (40, dimensions)) * random.integers(
        2, size=(40, dimensions)
    )
    points = centres.repeat(50, axis=0) + random.uniform(-3, 3, (2000, dimensions))
    assert assert_exact(points, 1.0) > 500
    assert assert_exact(points % far % far, 1.0, far) > 500


def test_a_vast_world_does_not_make_a_small_cloud_cost_its_square():
    points = np.random.default_rng(5).random((300_000, 2))
    assert_array_equal(pairs(points, 1e-4, world=1e18), pairs(points, 1e-4))


def test_points_outside_a_wrapping_world_are_brought_in():
    assert_array_equal(pairs([[-0.5, 3], [5, 5], [20.25, 13]], 1, world=10), [[0], [2]])


@pytest.mark.parametrize("points", [[], np.empty((0, 3)), [[1, 2]], [[0, 0], [5, 5]]], ids=str)
def test_no_pairs_are_two_empty_arrays_of_indices(points):
    for indices in pairs(points, 1):
        assert (indices.shape, indices.dtype) == ((0,), np.int64)


def test_any_layout_of_array_will_do():
    points = np.random.default_rng(4).random((3, 400), np.float32).T[::2]
    assert assert_exact(points, 0.2)


def test_an_answer_too_large_for_memory_is_refused(monkeypatch):
    monkeypatch.setattr(_pairs, "memory_available", lambda: 24 * 3_000_000)
    assert len(pairs(np.zeros((2000, 2)), 1)[0]) == 1_999_000
    with pytest.raises(ValueError, match=r"over 3,000,000 pairs .* smaller radius"):
        pairs(np.zeros((200_000, 2)), 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, 0], [np.nan, 1]], 1), r"points must be finite, but point 1 has \[nan, 1.0\]"),
        (([[0, 0]] * 700 + [[0, np.inf]], 1, 5), "points must be finite, but point 700"),
        (([[0, 0, 0, 0]], 1), r"shape \(n, 2\) or \(n, 3\)"),
        (([[0, 0]], -1), "radius must be"),
        (([[0, 0]], np.nan), "radius must be"),
        (([[0, 0]], 1, 0), "world must be"),
        (([[0, 0]], 1, (1, 2, 3)), "world must have 2 sides"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        pairs(*arguments)


@pytest.mark.parametrize("world", [900, (900, 400, 300)], ids=str)
@pytest.mark.parametrize("boundary", ["wrap", "bounce"])
def test_a_swarms_pairs_are_the_neighbours_that_its_next_step_sees(world, boundary):
    swarm = Swarm(500, seed=1, world=world, boundary=boundary)
    ends = np.concatenate(swarm.pairs())
    assert len(swarm.pairs(2 * swarm.radius)[0]) > len(ends)
    swarm.step()
    assert_array_equal(np.bincount(ends, minlength=500), swarm.neighbour_counts)

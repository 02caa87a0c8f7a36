"""`x[...]` with masks, tensors, arrays and lists, against PyTorch."""

import numpy as np
import pytest

import opkit as ok

VALUES = np.arange(24.0).reshape(2, 3, 4)
PLAIN = [0, -1, 3, None, slice(None), slice(1, None), slice(None, None, 2), True, False]
LISTS = [[1, 0], [-1], [0, 3], [], (1, 1), [[0], [1]], range(2), [True, False], [True, False, True]]
ARRAYS = [np.array(1), np.array([1, -2]), np.array([[1], [0]], np.int32), np.array(True)]
ARRAYS += [VALUES[0] % 3 == 0, VALUES[..., 0] > 6, np.array([False, True, True, False])]


def random_index(rng):
    """Parts, each with whether it is to be made a tensor."""
    pool = PLAIN + LISTS + ARRAYS
    parts = [pool[i] for i in rng.integers(len(pool), size=rng.integers(1, 4))]
    if rng.random() < 0.3:
        parts.insert(rng.integers(len(parts) + 1), ...)
    return [(part, isinstance(part, np.ndarray) and rng.random() < 0.7) for part in parts]


def outcome(system, action, parts):
    """The values and the gradients, or None for a refusal."""
    if system is not ok:  # PyTorch counts any array as one axis, even a mask that has two
        parts = [(part, isinstance(part, np.ndarray)) for part, _ in parts]
    index = tuple(system.tensor(part) if wrap else part for part, wrap in parts)
    x = system.tensor(VALUES).requires_grad_()
    refusals = ok.OpkitError if system is ok else (IndexError, RuntimeError)
    try:
        result, *leaves = action(system, x, index)
    except refusals:
        return None
    (result * result).sum().backward()
    return tuple(result.shape), result.tolist(), [leaf.grad.tolist() for leaf in leaves]


def read(system, x, index):
    return x[index], x


def write_a_number(system, x, index):
    y = x.clone()
    y[index] = 7
    return y, x


def write_a_tensor(system, x, index):
    y = x.clone()
    y[index] = -x[index][None]
    return y, x


def add_to(system, x, index):
    y = x.clone()
    y[index] += 1
    return y, x


@pytest.mark.parametrize("action", [read, write_a_number, write_a_tensor, add_to])
def test_random_indices(action, torch):
    rng, accepted = np.random.default_rng(0), 0
    for _ in range(200):
        parts = random_index(rng)
        expected = outcome(torch, action, parts)
        assert outcome(ok, action, parts) == expected, parts
        accepted += expected is not None
    assert accepted > 75


def test_a_bare_list_array_or_mask_reads_a_copy():
    x = ok.tensor([4, 5, 6])
    for index in ([2, 0], np.array([2, 0], np.uint16), ok.tensor([-1, 0])):
        assert x[index].tolist() == [6, 4]
        assert x[index].storage is not x.storage
    x[x > 4] = [1, 2]
    assert x[ok.tensor(1) :].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("index", "why"),
    [
        ([0.5], "elements of float64"),
        (ok.tensor([0.0]), "a tensor of float32"),
        ([[0], [1]], "ambiguous"),
        (([[0], [0, 1]],), "equal lengths"),
        ([0, None], "elements of object"),
        (np.array([2**64 - 1], np.uint64), "outside every axis"),
        ([0, 2], "holds 2 at"),
        ([True], "must have shape"),
        (([0, 1], [0, 1, 1]), "do not broadcast"),
        (([0], [0], [0]), "too many"),
    ],
)
def test_a_bad_index_is_refused_and_nothing_is_written(index, why):
    x = ok.tensor([[1, 2], [3, 4]])
    with pytest.raises(ok.IndexingError, match=why):
        x[index]
    with pytest.raises(ok.IndexingError, match=why):
        x[index] = 0
    assert x.tolist() == [[1, 2], [3, 4]]


def test_on_meta_lists_follow_the_tensor_and_a_mask_gives_a_symbol():
    x = ok.empty(("batch", 3), device="meta")
    assert x[:, [0, 2]].shape == ("batch", 2)
    count, columns = x[x[:, 0] > 0].shape
    assert (count.name[0], columns) == ("u", 3)
    x[x > 0] = 1
    assert x.shape == ("batch", 3)


def test_a_view_of_data_cannot_be_symbolic():
    (n,) = ok.empty(("n",), device="meta").shape
    for index in (n, slice(n)):
        with pytest.raises(ok.ShapeError, match="cannot be symbolic"):
            ok.tensor([1, 2])[index]

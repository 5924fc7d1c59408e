"""What float16 and bfloat16 rows are good for. test_table_model.py has their exact bits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pskv
from monitoring import Endpoint
from reference import noise
from sixteen_bits import DTYPES, as_sent, draws, nearest, stochastic
from table_story import scanned


@pytest.mark.parametrize("steps", [5000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("dtype", "last_place"), [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_updates_too_small_for_16_bits_add_up_on_average(dtype, last_place, steps):
    """Rows go up and down from ±1.5, by a 4,096th of their last place at a time."""
    ids, dim, change = np.arange(4), 1024, last_place / 4096
    first = np.float32([[1.5], [1.5], [-1.5], [-1.5]]).repeat(dim, axis=1)
    directions = np.float32([[1], [-1], [1], [-1]])
    gradients = (change * directions).repeat(dim, axis=1)
    with pskv.create("local") as kv:
        kv.init_table("t", values=first, dtype=dtype, optimizer=pskv.Add())
        for _ in range(steps):
            kv.push_rows("t", ids, gradients)
        places = (kv.pull_rows("t", ids) - first) * directions / last_place
    # Each element's count of whole places is binomial, unless their draws are related.
    expected = steps / 4096
    assert_allclose(places.mean(axis=1), expected, atol=4 * np.sqrt(expected / dim))
    assert_allclose(places.var(axis=1), expected, rtol=0.25)
    assert np.abs(np.corrcoef(places) - np.eye(4)).max() < 4 / np.sqrt(dim)


@pytest.mark.sanitize
@pytest.mark.parametrize("rule", [pskv.Adagrad, pskv.RowwiseAdagrad])
def test_tiny_gradients_reach_a_float16_table(cluster, rule):
    """In float16 itself, 1e-8 is 0. Each row has gradients of its own size."""
    ids = np.arange(4)
    gradients = np.float32([[1e-8], [-1e-8], [1e-6], [1e6]]).repeat(5, axis=1)

    def worker(kv):
        for dtype in "float16", "float32":
            kv.init_table(dtype, 5, dtype=dtype, init="zeros", optimizer=rule(lr=0.1))
            for _ in range(3):
                kv.push_rows(dtype, ids, gradients)
        return kv.pull_rows(["float16", "float32"], [ids, ids])

    half, single = cluster.run(worker)[0]
    assert half.dtype == np.float16
    assert (np.abs(single) > 0.2).all()
    assert_allclose(half, single, rtol=3e-3)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("rule", "sign"),
    [(pskv.Add(), 1), (pskv.SGD(lr=1), -1), (pskv.Adagrad(lr=8192), -1), (pskv.Adam(lr=8192), -1)],
)
def test_an_update_that_would_overflow_float16_is_left_out_and_reported(cluster, rule, sign):
    first = np.float16([[60000, 0, -60000], [0, 0, 0]])
    gradients = sign * np.float32([[4096, 4096, -4096], [4096, 4096, -4096]])

    def worker(kv):
        kv.init_table("t", values=first, optimizer=rule)
        kv.push_rows("t", [0, 1], gradients)
        with pytest.raises(pskv.NonFiniteError, match='"t" left out elements') as caught:
            kv.pull_rows("t", [0, 1])
        assert_array_equal(caught.value.result, [[60000, 8192, -60000], [8192, 8192, -8192]])
        kv.push_rows("t", [1], -gradients[:1])
        assert np.isfinite(kv.pull_rows("t", [0, 1])).all()

    cluster.run(worker, servers=2)


@pytest.mark.parametrize("rule", [pskv.Assign(), pskv.RowwiseAdagrad(lr=1e5)])
def test_finite_pushes_leave_float16_rows_finite(rule):
    with pskv.create("local") as kv:
        kv.init_table("t", values=np.float16([[3, 3]]), optimizer=rule)
        with pytest.raises(pskv.NonFiniteError):
            kv.push_rows_async("t", [0, 0], np.float16([[60000, 0]] * 2)).wait()
        assert kv.pull_rows("t", 0)[0] == 3


def test_16_bit_rows_take_half_the_bytes_to_and_from_a_server(cluster):
    flags, ids, dim = cluster.flags, np.arange(1000), 64
    # Pushed and pulled. A pushed row has its id, and in float16 its scale.
    row_bytes = {"float32": (256 + 8, 256), "bfloat16": (128 + 8, 128), "float16": (128 + 10, 128)}

    def worker(kv):
        for dtype in row_bytes:
            kv.init_table(dtype, dim, dtype=dtype, optimizer=pskv.RowwiseAdagrad())
            kv.push_rows(dtype, ids, np.ones((len(ids), dim), np.float32))
            kv.pull_rows(dtype, ids, np.empty((len(ids), dim), np.float32))
            flags.wait(f"{dtype} seen")

    job = cluster.start(worker, workers=1)
    pushed = pulled = 0
    for dtype, (pushed_row, pulled_row) in row_bytes.items():
        pushed, pulled = pushed + len(ids) * pushed_row, pulled + len(ids) * pulled_row
        [server] = Endpoint.of(job).wait(
            lambda status, least=pulled: status["servers"][0].get("pulled_bytes", 0) >= least
        )["servers"]
        assert (server["pushed_bytes"], server["pulled_bytes"]) == (pushed, pulled)
        flags.set(f"{dtype} seen")
    job.finish()


@pytest.mark.sanitize
@pytest.mark.parametrize("env", [{}, {"PSKV_TRANSPORT": "tcp", "PSKV_KERNELS": "portable"}])
def test_rows_of_any_length(cluster, env):
    """Lengths on both sides of the vectors' widths, and longer than a server widens at once."""
    dims = [1, 2, 7, 9, 15, 16, 31, 32, 33, 63, 64, 65, 127, 128, 129, 4097]

    def worker(kv):
        for dtype in DTYPES:
            for dim in dims:
                key, ids = f"{dtype} {dim}", np.arange(-20, 21 if dim > 100 else 600)
                first, gradients = noise(dim, (2, len(ids), dim), np.float32)
                kv.init_table(key, dim, dtype=dtype, init="zeros", seed=dim, optimizer=pskv.Add())
                kv.set_rows(key, ids, first)
                kv.push_rows(key, ids, gradients)
                exact = nearest(first, dtype) + as_sent(gradients, dtype)
                expected = stochastic(exact, dtype, draws(key, dim, ids.tolist(), 1, dim))
                for taken in np.float32, DTYPES[dtype]:
                    rows = kv.pull_rows(key, ids[::-1], np.empty(first.shape, taken))
                    assert_array_equal(rows[::-1].astype(np.float32), expected, key)
                assert_array_equal(scanned(kv, key)[1], expected, key)

    cluster.run(worker, workers=1, servers=2, env=env)

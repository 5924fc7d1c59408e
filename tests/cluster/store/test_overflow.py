"""A finite push is applied, or is met with NonFiniteError. It never leaves NaN or infinity."""

import functools

import numpy as np
import pytest

import pskv

RULES = [
    pskv.Assign,
    pskv.Add,
    functools.partial(pskv.SGD, lr=1),
    functools.partial(pskv.SGD, lr=1e3, momentum=0.9, weight_decay=0.1),
    functools.partial(pskv.Adam, amsgrad=True),
    functools.partial(pskv.AdamW, eps=0),
    pskv.Adagrad,
    functools.partial(pskv.RMSprop, centered=True, momentum=0.5),
    pskv.FTRL,
]
DIM = 40


def attempt(call, *args, **options):
    """The call's result, and whether it raised NonFiniteError."""
    try:
        return call(*args, **options), False
    except pskv.NonFiniteError as error:
        return error.result, True


def train_on_extremes(kv, mode):
    """Each key's values and errors, after pushes of every size and then ordinary ones."""
    shared, own = np.random.default_rng(0), np.random.default_rng(1 + kv.rank)
    cases = [(rule, dtype, False) for rule in RULES for dtype in ("f2", "f4", "f8")]
    cases += [(rule, kind, True) for rule in [*RULES, pskv.RowwiseAdagrad] for kind in ("f4", "f8")]
    history = []
    for key, (rule, dtype, is_table) in enumerate(cases):
        optimizer = rule(rescale=shared.choice([1, 1, 1e10]))
        options = {"optimizer": optimizer, "reduce": shared.choice(["sum", "mean"]), "mode": mode}
        if is_table:
            kv.init_table(key, DIM, dtype=dtype, init="zeros", **options)
        else:
            kv.init(key, np.zeros(DIM, dtype), **options)
        for power in [*shared.choice([0.3, 0.45, 0.55, 0.9, 0.99, 1, 1], 8), 0]:
            size = float(np.finfo(dtype).max) ** power
            gradient = (size * own.uniform(0.2, 1, (3, DIM))).astype(dtype)
            weight = shared.choice([1e-30, 1, 1e30]) if options["reduce"] == "mean" else None
            if is_table:
                _, refused = attempt(
                    kv.push_rows_async(key, [1, 2, 1], gradient, weight=weight).wait
                )
                value = kv.pull_rows(key, [1, 2])
            else:
                value, refused = attempt(kv.pushpull, key, gradient[0], weight=weight)
            assert np.isfinite(value).all(), (optimizer, dtype, is_table, size)
            history.append((value.tobytes(), refused))
    assert 0.1 < np.mean([refused for _, refused in history]) < 0.9
    return history


@pytest.mark.sanitize
def test_extreme_pushes_give_the_same_finite_bits_and_errors_on_any_servers(cluster):
    def worker(kv):
        return train_on_extremes(kv, "sync")

    whole = cluster.run(worker, servers=1)
    assert whole[0] == whole[1]
    assert cluster.run(worker, servers=3, env={"PSKV_CHUNK_BYTES": 64}) == whole


def test_extreme_pushes_that_are_applied_on_arrival_leave_finite_values():
    with pskv.create("local") as kv:
        train_on_extremes(kv, "async")


@pytest.mark.parametrize("rule", [pskv.Adam, pskv.Adagrad, pskv.FTRL, RULES[7]])
def test_a_gradient_whose_square_overflows_changes_nothing(rule):
    with pskv.create("local") as kv:
        kv.init(["hit", "spared"], [np.zeros(2, "f4")] * 2, optimizer=rule())
        with pytest.raises(pskv.NonFiniteError):
            kv.pushpull("hit", [1e21, 1])
        hit, spared = kv.pushpull(["hit", "spared"], [[1, 2]] * 2)
        assert (hit == spared).all() and (hit < 0).all()

        kv.init("clipped", np.zeros(2, "f4"), optimizer=rule(clip=1))
        assert (kv.pushpull("clipped", [1e21, 1]) == spared[0]).all()


def test_an_element_that_would_overflow_keeps_its_value_and_trains_on(cluster):
    def worker(kv):
        # One call with several small keys is summed by a path of its own.
        keys = ["a", "b"]
        kv.init(keys, [np.zeros(2, "f2")] * 2, optimizer=pskv.SGD(lr=1, momentum=0.5))
        kv.pushpull(keys, [[24_000, 1], [1, 1]])
        with pytest.raises(pskv.NonFiniteError, match=r'key "a" left out .* float16') as caught:
            kv.pushpull(keys, [[1, 1], [1, 1]])
        return np.array([caught.value.result, kv.pushpull(keys, [[-4000, 0], [0, 0]])]).tolist()

    expected = [[[-48_000, -5], [-5, -5]], [[-40_000, -6.5], [-6.5, -6.5]]]
    assert cluster.run(worker) == [expected] * 2


def test_a_rescale_that_only_one_worker_has_set_cannot_overflow(cluster):
    def worker(kv):
        kv.init("w", np.zeros(2, "f4"), optimizer=pskv.SGD(lr=1))
        if kv.rank == 0:
            kv.set_optimizer(pskv.SGD(lr=1, rescale=2.0**40), "w")
        value, refused = attempt(kv.pushpull, "w", [1e30 * kv.rank, 1])
        return value.tolist(), refused

    assert cluster.start(worker).finish(quiet=False) == [([0, -(2.0**41)], True)] * 2


def test_infinities_that_are_given_stay_and_raise_nothing():
    with pskv.create("local") as kv:
        kv.init("mask", np.array([-np.inf, 0]), optimizer=pskv.SGD(lr=1))
        assert kv.pushpull("mask", [1, 1]).tolist() == [-np.inf, -1]
        for name, rule in [("add", pskv.Add(rescale=2)), ("assign", pskv.Assign(rescale=2))]:
            kv.init(name, np.zeros(2), optimizer=rule)
            assert kv.pushpull(name, [np.inf, 1]).tolist() == [np.inf, 2]

"""The servers' update rules against independent references."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pskv
import reference
from reference import noise
from rules import RULES, lr_changes

STEPS = 50
SIZE = 1037


@pytest.mark.sanitize
def test_every_rule_matches_its_reference_over_50_steps(cluster):
    cases = [(*rule, dtype) for rule in RULES for dtype in (np.float64, np.float32)]

    def worker(kv):
        for key, (name, options, dtype) in enumerate(cases):
            kv.init(key, noise(0, SIZE, dtype), optimizer=getattr(pskv, name)(**options))
        for step in range(STEPS):
            for key, (name, options, _) in enumerate(cases):
                if changes := lr_changes(name, options, step):
                    kv.set_lr(changes["lr"], keys=[key])
            gradient = noise((step, kv.rank, 1), SIZE)
            values = kv.pushpull(range(len(cases)), [gradient.astype(case[2]) for case in cases])
        return values

    first, *others = cluster.run(worker, workers=3, servers=2, env={"PSKV_CHUNK_BYTES": 4096})
    sums = [sum(noise((step, rank, 1), SIZE) for rank in range(3)) for step in range(STEPS)]
    for key, (name, options, dtype) in enumerate(cases):
        expected = getattr(reference, name)(noise(0, SIZE), **options)
        for step, gradient in enumerate(sums):
            expected.step(gradient, **lr_changes(name, options, step))
        tolerance = 1e-11 if dtype is np.float64 else 2e-5
        assert_allclose(first[key], expected.w, tolerance, tolerance, err_msg=str(cases[key]))
        for other in others:
            assert_array_equal(other[key], first[key])


def test_batches_of_32_32_and_5_give_the_weights_of_one_batch_of_69(cluster):
    inputs, targets = noise(1, (69, 20)), noise(2, (69, 3))

    def gradient(w, rows):
        return inputs[rows].T @ (inputs[rows] @ w - targets[rows]) / len(inputs[rows])

    def worker(kv):
        rows = slice(32 * kv.rank, 32 * kv.rank + 32)
        w = np.zeros((20, 3), np.float32)
        kv.init("w", w, reduce="mean", optimizer=pskv.SGD(lr=0.1, momentum=0.9))
        for _ in range(30):
            w = kv.pushpull("w", gradient(w, rows).astype(np.float32), weight=len(inputs[rows]))
        return w

    serial = reference.SGD(np.zeros((20, 3)), lr=0.1, momentum=0.9)
    for _ in range(30):
        serial.step(gradient(serial.w, slice(None)))
    for w in cluster.launch(worker, workers=3, servers=2).finish():
        assert_allclose(w, serial.w, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_steps_too_small_for_a_16_bit_key_add_up_in_its_master_weights(dtype):
    with pskv.create("local") as kv:
        kv.init("w", np.ones(40, dtype), optimizer=pskv.SGD(lr=2**-14))
        assert_array_equal(kv.pushpull("w", np.ones(40, dtype)), 1)
        for _ in range(255):
            kv.push("w", np.ones(40, dtype))
        assert_array_equal(kv.pull("w"), 1 - 2**-6)


def test_set_optimizer_keeps_the_state_only_while_the_rule_stays():
    gradients = noise(3, (9, 10))
    with pskv.create("local") as kv:
        kv.init("w", np.zeros(10))
        expected = reference.SGD(np.zeros(10), lr=0.1, momentum=0.9)
        kv.set_optimizer(pskv.SGD(lr=0.1, momentum=0.9), keys=["w"])
        for g in gradients[:3]:
            assert_allclose(kv.pushpull("w", g), expected.step(g))
        kv.set_optimizer(pskv.SGD(lr=0.2, momentum=0.5), keys="w")
        for g in gradients[3:6]:
            assert_allclose(kv.pushpull("w", g), expected.step(g, lr=0.2, momentum=0.5))
        expected = reference.Adam(expected.w, lr=0.1)
        kv.set_optimizer(pskv.Adam(lr=0.1), keys=["w"])
        for g in gradients[6:]:
            assert_allclose(kv.pushpull("w", g), expected.step(g))


def test_set_lr_without_keys_refuses_to_flatten_different_rates():
    with pskv.create("local") as kv:
        kv.init(["a", "b"], [0.0, 0.0], optimizer=pskv.SGD(lr=1))
        kv.init("metric", 0.0)
        kv.set_lr(2)
        assert kv.pushpull(["a", "b", "metric"], [1.0, 1.0, 1.0]) == [-2, -2, 1]
        kv.set_lr(3, keys=["b"])
        with pytest.raises(pskv.Error, match="keys"):
            kv.set_lr(4)
        with pytest.raises(pskv.Error, match="metric"):
            kv.set_lr(4, keys=["metric"])
        assert kv.pushpull(["a", "b"], [1.0, 1.0]) == [-4, -5]


@pytest.mark.parametrize(
    ("optimizer", "complaint"),
    [
        (pskv.SGD(lr=-1), "lr"),
        (pskv.SGD(lr=float("nan")), "lr"),
        (pskv.SGD(lr="0.1"), "lr must be a number"),
        (pskv.SGD(nesterov=True), "momentum"),
        (pskv.Adam(betas=(0.9, 1)), "beta2"),
        (pskv.Adam(betas=0.9), "two numbers"),
        (pskv.Add(clip=-1), "clip"),
        (pskv.SGD, "expected an optimizer"),
        ("sgd", "expected an optimizer"),
    ],
)
def test_bad_hyperparameters_are_refused(optimizer, complaint):
    with pskv.create("local") as kv, pytest.raises(pskv.ArgumentError, match=complaint):
        kv.init("w", np.zeros(3), optimizer=optimizer)


def test_the_lowest_ranks_hyperparameters_apply_with_one_warning(cluster):
    def worker(kv):
        kv.init("w", 0.0, optimizer=pskv.SGD(lr=1))
        kv.set_lr([2, 16, 128][kv.rank])
        return [float(kv.pushpull("w", 1.0)) for _ in range(3)]

    job = cluster.start(worker, workers=3)
    assert job.finish(quiet=False) == [[-6, -12, -18]] * 3
    [warning] = job.stderr.splitlines()
    assert '"w"' in warning

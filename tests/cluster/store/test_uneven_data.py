"""Uneven data needs no padding, and gives the same bits however the job is arranged."""

import random
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pskv
import reference
from reference import noise

BATCHES = [9, 10, 10, 0]
EPOCHS = 3
FEATURES, OUTPUTS = 700, 4


def batch(rank, index):
    inputs = noise((1, rank, index), (3 + rank + index % 4, FEATURES)) / FEATURES**0.5
    return inputs, inputs @ noise(2, (FEATURES, OUTPUTS)) + 0.5


def loss_and_gradients(w, b, inputs, targets):
    residual = inputs @ w + b - targets
    return (residual**2).mean(), inputs.T @ residual / len(inputs), residual.mean(axis=0)


def schedule(version):
    return 0.3 / (1 + version / 20)


def train(kv, dtype=np.float64, batches=BATCHES, delay_seed=None):
    """Returns the weights, the bias and each epoch's mean loss."""
    delays = random.Random(f"{delay_seed} {kv.rank}")
    zeros = [np.zeros((FEATURES, OUTPUTS), dtype), np.zeros(OUTPUTS, dtype)]
    kv.init(["w", "b"], zeros, reduce="mean", optimizer=pskv.SGD(lr=1, momentum=0.5))
    kv.init("loss", 0.0, reduce="mean", mode="sync")
    losses = []
    for _ in range(EPOCHS):
        w, b = kv.pull(["w", "b"])
        total, seen = 0.0, 0
        for index in range(batches[kv.rank]):
            inputs, targets = batch(kv.rank, index)
            loss, *gradients = loss_and_gradients(w, b, inputs, targets)
            total, seen = total + loss * len(inputs), seen + len(inputs)
            if delay_seed is not None:
                time.sleep(delays.random() * 0.008)
            kv.set_lr(schedule(kv.version("w")))
            w, b = kv.pushpull(["w", "b"], [g.astype(dtype) for g in gradients], weight=len(inputs))
        kv.barrier()
        losses.append(float(kv.pushpull("loss", total / max(seen, 1), weight=seen)))
    return *kv.pull(["w", "b"]), losses, kv.version("w")


def train_serially():
    w = reference.SGD(np.zeros((FEATURES, OUTPUTS)), momentum=0.5)
    b = reference.SGD(np.zeros(OUTPUTS), momentum=0.5)
    losses = []
    for _ in range(EPOCHS):
        total, seen = 0.0, 0
        for index in range(max(BATCHES)):
            parts = [batch(rank, index) for rank, count in enumerate(BATCHES) if index < count]
            inputs, targets = map(np.concatenate, zip(*parts))
            loss, w_gradient, b_gradient = loss_and_gradients(w.w, b.w, inputs, targets)
            total, seen = total + loss * len(inputs), seen + len(inputs)
            b.step(b_gradient, lr=schedule(w.t))
            w.step(w_gradient, lr=schedule(w.t))
        losses.append(total / seen)
    return w.w, b.w, losses, w.t


def bits(result):
    return [np.asarray(part).tobytes() for part in result]


@pytest.mark.sanitize
def test_9_10_10_and_0_batches_match_serial_training(cluster):
    expected = train_serially()
    for result in cluster.launch(train, workers=4, servers=2).finish():
        for part, expected_part in zip(result, expected):
            assert_allclose(part, expected_part, rtol=1e-10, atol=1e-12)


def test_they_finish_with_bounded_staleness_too(cluster):
    job = cluster.start(train, workers=4, servers=2, staleness=2)
    first, *others = job.finish()
    *_, losses, version = first
    assert version == EPOCHS * sum(BATCHES)
    assert losses[-1] < losses[0]
    assert all(bits(other) == bits(first) for other in others)


def test_servers_transports_kernels_and_delays_do_not_change_a_bit(cluster):
    arrangements = [
        (1, {"PSKV_TRANSPORT": "tcp"}),
        (2, {"PSKV_CHUNK_BYTES": 4096, "PSKV_KERNELS": "portable"}),
        (3, {"PSKV_CHUNK_BYTES": 4096, "PSKV_TRANSPORT": "tcp", "PSKV_SERVER_THREADS": 3}),
        (3, {}),
    ]
    results = []
    for seed, (servers, env) in enumerate(arrangements):

        def worker(kv, seed=seed):
            return bits(train(kv, np.float32, delay_seed=seed))

        results += cluster.run(worker, workers=4, servers=servers, env=env)
    assert all(result == results[0] for result in results)


def test_the_one_process_store_gives_the_same_bits(cluster):
    def worker(kv):
        return bits(train(kv, np.float32, batches=[10]))

    with pskv.create("local") as kv:
        assert cluster.run(worker, workers=1, servers=2) == [worker(kv)]

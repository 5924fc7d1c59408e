"""Compressed keys, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

import pskv
from proxy import Proxy
from reference import Adam, noise

KINDS = ["float16", "bfloat16", "2bit"]
HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
# Chunks whose codes end within a byte, and several of the kernels' blocks.
SIZE, ODD_CHUNKS = 5003, {"PSKV_CHUNK_BYTES": 100}


def pulled(kind, values):
    return values.astype(HALVES.get(kind, np.float32)).astype(np.float32)


class Sender:
    """One worker's pushes to one key."""

    def __init__(self, kind, threshold=0.5):
        self.kind, self.threshold, self.residual = kind, np.float32(threshold), np.float32(0)

    def send(self, gradient):
        due = gradient + self.residual
        sent = pulled(self.kind, due)
        if self.kind == "2bit":
            sent = self.threshold * (due >= self.threshold) - self.threshold * (
                due <= -self.threshold
            )
        self.residual = due - sent
        return sent


def gradient(step, rank, size=SIZE):
    return noise((step, rank), size, np.float32) * np.float32(0.4)


def expected_sums(kind, steps, workers=3, size=SIZE):
    senders = [Sender(kind) for _ in range(workers)]
    for step in range(steps):
        sent = [sender.send(gradient(step, rank, size)) for rank, sender in enumerate(senders)]
        yield pulled(kind, sum(sent[1:], sent[0]))


def take_steps(kv, steps, size=SIZE):
    """Each kind's key is named after it."""
    for kind in KINDS:
        kv.init(kind, np.zeros(size, np.float32), compression=kind)
    return [kv.pushpull(KINDS, [gradient(step, kv.rank, size)] * 3) for step in steps]


def assert_sums(results, first_step=0, **options):
    for place, kind in enumerate(KINDS):
        expected = list(expected_sums(kind, first_step + len(results), **options))[first_step:]
        assert_array_equal([sums[place] for sums in results], expected, kind)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("servers", "env"),
    [(1, {"PSKV_TRANSPORT": "tcp"}), (3, {**ODD_CHUNKS, "PSKV_KERNELS": "portable"})],
)
def test_sums_have_the_bits_of_the_reference(cluster, servers, env):
    results = cluster.run(lambda kv: take_steps(kv, range(5)), workers=3, servers=servers, env=env)
    for result in results:
        assert_sums(result)


@pytest.mark.parametrize("kernels", ["portable", "avx2", "auto"])
def test_every_length_and_instruction_set(kernels):
    try:
        kv = pskv.create("local", settings={"PSKV_KERNELS": kernels})
    except pskv.ConfigError:
        pytest.skip(f"this processor has no {kernels}")
    with kv:
        for size in [*range(70), 1023, 1024, 1025, 2051]:
            for kind in KINDS:
                kv.init(f"{kind} {size}", np.zeros(size, np.float32), compression=kind)
                got = [kv.pushpull(f"{kind} {size}", gradient(step, 0, size)) for step in range(3)]
                assert_array_equal(got, list(expected_sums(kind, 3, 1, size)))


@pytest.mark.sanitize
def test_an_automatic_threshold_is_right_on_average_however_the_key_is_cut(cluster):
    scales = np.float32([0, 1e-30, 1e-3, 1, 0, 1e30])
    pushes = [scale * gradient(step, 0) for step, scale in enumerate(scales)]
    pushes[3][[7, 4000]] = np.inf, np.nan

    def worker(kv):
        kv.init("w", np.zeros(SIZE, np.float32), compression="2bit", threshold="auto")
        assert kv.describe("w").threshold == "auto"
        with pytest.raises(pskv.MismatchError, match=r"threshold 0\.5 .* threshold auto"):
            kv.init("w", np.zeros(SIZE, np.float32), compression="2bit")
        return [ticket.wait() for ticket in [kv.pushpull_async("w", each) for each in pushes]]

    [results] = cluster.run(worker, workers=1)
    assert_array_equal(cluster.run(worker, workers=1, servers=3, env=ODD_CHUNKS), [results])
    for values, sent in zip(pushes, results):
        finite = np.isfinite(values)
        assert_array_equal(np.isfinite(sent), finite)
        values, sent = values[finite].astype(np.float64), sent[finite]
        if not values.any():
            assert not sent.any()
            continue
        threshold = values @ values / np.abs(values).sum()
        assert_allclose(sent[sent != 0], threshold * np.sign(values[sent != 0]), rtol=1e-6)
        chances = np.minimum(1, np.abs(values) / threshold)
        assert sent[chances == 1].all()
        # Each fifth has 1,000 draws, whose mean has a deviation of at most 0.016.
        for fifth in np.array_split(np.argsort(chances), 5):
            assert (sent[fifth] != 0).mean() == pytest.approx(chances[fifth].mean(), abs=0.06)


def test_a_key_saved_with_a_fixed_threshold_restores_under_the_automatic_one(tmp_path):
    options = {"compression": "2bit", "optimizer": pskv.Add()}
    with pskv.create("local") as kv:
        kv.init("w", np.zeros(9, np.float32), **options)
        kv.push("w", np.full(9, 0.75, np.float32))
        kv.save(tmp_path)
    with pskv.create("local") as kv:
        kv.init("w", np.zeros(9, np.float32), threshold="auto", **options)
        kv.restore(tmp_path)
        assert_array_equal(kv.pushpull("w", np.full(9, 2**-10, np.float32)), 0.5 + 2**-10)


def test_queued_pushes_and_weights_reach_an_optimizer_in_order(cluster):
    def worker(kv):
        start = np.full(SIZE, 1 / 3, np.float32)
        for kind in KINDS:
            threshold = 0.3 if kind == "2bit" else None
            options = {"reduce": "mean", "optimizer": pskv.Adam(lr=1e-4)}
            kv.init(kind, start, compression=kind, threshold=threshold, **options)
        tickets = []
        for step in range(6):
            values = [gradient(step, kv.rank)] * 3
            tickets.append(kv.push_async(KINDS, values, weight=(step + kv.rank) % 3))
        for ticket in tickets:
            ticket.wait()
        kv.save("ckpt")
        return kv.pull(KINDS)

    job = cluster.start(worker, workers=3)
    results = job.finish()[0]
    stored = load_file(next(job.folder.glob("ckpt/*/part-0.safetensors")))
    for kind, result in zip(KINDS, results):
        senders, rule = [Sender(kind, 0.3) for _ in range(3)], Adam(np.full(SIZE, 1 / 3), lr=1e-4)
        for step in range(6):
            weights = {rank: (step + rank) % 3 for rank in range(3) if (step + rank) % 3}
            rule.step(sum(w * senders[r].send(gradient(step, r)) for r, w in weights.items()) / 3)
        # Steps far below a half's last digit add up, because the servers keep float32.
        assert_allclose(stored[f"{kind}#0#value"], rule.w, atol=1e-6)
        assert_array_equal(result, pulled(kind, stored[f"{kind}#0#value"]))


def test_the_sequence_of_mxnets_own_test(cluster):
    def worker(kv):
        kv.init(
            "w", np.zeros((2, 3), np.float32), optimizer=pskv.Add(rescale=2), compression="2bit"
        )
        pushes = [np.full((2, 3), value, np.float32) for value in (0, 0.4, 0.1, 0.2, 0.3, 0.5)]
        return [set(kv.pushpull("w", push).ravel()) for push in pushes]

    assert cluster.run(worker, workers=3)[0] == [{0}, {0}, {3}, {3}, {6}, {9}]


@pytest.mark.parametrize("kind", KINDS)
def test_nan_arrives_and_spares_the_residual(kind):
    small, bad = np.full(3, 0.3, np.float32), np.float32([np.nan, -np.inf, 0.3])
    with pskv.create("local") as kv:
        kv.init("sum", small, compression=kind)
        kv.init("w", small * 0, compression=kind, optimizer=pskv.SGD(lr=1))
        twice, thrice = Sender(kind), Sender(kind)
        twice.send(small), thrice.send(small), thrice.send(small)
        first = -kv.pushpull(["sum", "w"], [small, small])[0]
        assert np.isfinite(kv.pushpull("sum", bad)).tolist() == [False, False, True]
        with pytest.raises(pskv.NonFiniteError):
            kv.pushpull("w", bad)
        second = twice.send(small)
        assert_array_equal(kv.pushpull("sum", small), [*second[:2], thrice.send(small)[2]])
        assert_array_equal(kv.pushpull("w", small), pulled(kind, first - second))


def test_what_float16_cannot_hold_never_reaches_an_optimizer(cluster):
    def worker(kv):
        kv.init("w", np.zeros(1, np.float32), compression="float16", optimizer=pskv.SGD(lr=0.25))
        with pytest.raises(pskv.NonFiniteError, match=r"worker 1 pushed .* would overflow"):
            kv.pushpull("w", np.float32([7e4 * kv.rank]))
        # The residual of the first would take the second past the largest float16.
        return [kv.pushpull("w", np.float32([value * kv.rank]))[0] for value in (65488, 65504)]

    assert cluster.run(worker)[0] == [-16368, -32736]


@pytest.mark.parametrize("kind", KINDS)
def test_a_server_finds_nan_from_a_worker_that_knows_of_no_optimizer(cluster, kind):
    def worker(kv):
        kv.init("w", np.ones(SIZE, np.float32), compression=kind)
        value = np.zeros(SIZE, np.float32)
        value[-1] = np.nan if kv.rank else 0
        if kv.rank == 0:
            kv.set_optimizer(pskv.SGD(lr=1), "w")
        with pytest.raises(pskv.NonFiniteError, match="worker 1 pushed"):
            kv.pushpull("w", value)
        return set(kv.pull("w"))

    assert cluster.run(worker) == [{1}, {1}]


@pytest.mark.slow
def test_fewer_bytes_cross_the_network_and_a_resend_codes_nothing_twice(cluster):
    size = 1 << 18
    with Proxy(cluster.reserve_port()) as proxy:
        env = {**proxy.server_env, "PSKV_TRANSPORT": "tcp", "PSKV_GRACE": 20}
        cluster.run(lambda kv: take_steps(kv, range(4), size) and None, env=env)
        payload = 4 * size * (3 + 2 * 4 * (1 + 1 + 17 / 16))  # first values; workers, steps, kinds
        assert payload < proxy.relayed_bytes < 1.01 * payload
        proxy.cut_after(5_000_000 * count for count in range(1, 5))
        results = cluster.run(lambda kv: take_steps(kv, range(4), size), env=env)
        assert proxy.num_cuts == 4
    assert_sums(results[0], workers=2, size=size)


@pytest.mark.sanitize
@pytest.mark.slow
def test_residuals_are_saved_and_restored(cluster, tmp_path):
    size = 600_001  # more blocks than are in flight at once

    def first(kv):
        take_steps(kv, range(2), size)
        if kv.rank != 1:  # its residuals are saved from a barrier
            kv.save(tmp_path / "ckpt", state=b"kept")
        kv.barrier()
        take_steps(kv, [7], size)
        kv.restore(tmp_path / "ckpt")
        return take_steps(kv, [2], size)

    def second(kv):
        assert kv.restore(tmp_path / "ckpt") == [b"kept", None, b"kept"]
        assert kv.describe("2bit").threshold == 0.5
        return take_steps(kv, [2], size)

    for worker, servers in (first, 2), (second, 1):
        assert_sums(cluster.run(worker, workers=3, servers=servers)[1], first_step=2, size=size)


def test_a_restore_with_other_workers_or_compression_loses_no_residual(cluster, tmp_path):
    zero = np.zeros(1, np.float32)

    def save(kv):
        kv.init("w", zero, compression="2bit", threshold=100, optimizer=pskv.Add())
        kv.push("w", zero + 2**kv.rank)
        if kv.rank < 3:  # the last has closed, and takes its residual with it
            kv.save(tmp_path)

    def restore(kv, compression):
        kv.init("w", zero, compression=compression)
        kv.restore(tmp_path)
        return kv.pushpull("w", zero)[0]

    cluster.run(save, workers=4)
    saved = load_file(next(tmp_path.glob("*/workers.safetensors")))
    assert [saved[f"w#{rank}#residual"][0] for rank in range(4)] == [1, 2, 4, 0]
    assert cluster.run(lambda kv: restore(kv, "float16"), workers=2) == [7, 7]
    for compression, total in ("bfloat16", 7), (None, 0):
        with pskv.create("local") as kv:
            assert restore(kv, compression) == total


def test_mistakes_are_named():
    value = np.zeros(4, np.float32)
    with pskv.create("local") as kv:
        for options, message in [
            ({"compression": "fp16"}, "float16"),
            ({"compression": "float16", "threshold": 1}, "only 2bit compression has a threshold"),
            ({"threshold": 1}, "only 2bit compression has a threshold"),
            ({"compression": "2bit", "threshold": 0}, "above 0"),
            ({"compression": "2bit", "threshold": -1}, "from 1e-30 to 1e30, not -1"),
            ({"compression": "2bit", "threshold": np.nan}, "from 1e-30 to 1e30, not nan"),
        ]:
            with pytest.raises(pskv.ArgumentError, match=message):
                kv.init("w", value, **options)
        with pytest.raises(pskv.ArgumentError, match="dense float32 keys, not float64"):
            kv.init("w", np.zeros(4), compression="2bit")
        kv.init("w", value, compression="2bit")
        with pytest.raises(pskv.MismatchError, match=r"compression none .* compression 2bit"):
            kv.init("w", value)
        with pytest.raises(pskv.MismatchError, match=r"threshold 2 .* threshold 0\.5"):
            kv.init("w", value, compression="2bit", threshold=2)
        assert kv.describe("w").compression == "2bit"

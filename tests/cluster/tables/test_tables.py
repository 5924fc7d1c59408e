"""Tables in jobs of real processes, against plain references."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pskv
from proxy import Proxy
from reference import noise
from rules import RULES, lr_changes
from table_reference import Table

pytestmark = pytest.mark.sanitize

# Beside each id that a float would round stands the one that it would become.
IDS = np.array(
    [0, 1, 2, 2**24, 2**24 + 1, 2**32, 2**53, 2**53 + 1, 2**63, 2**64 - 2, 2**64 - 1], np.uint64
)
DIM = 19
TABLE_RULES = [
    *RULES,
    ("RowwiseAdagrad", {}),
    ("RowwiseAdagrad", {"lr": 0.2, "lr_decay": 0.05, "weight_decay": 0.1, "eps": 0.01}),
    ("RowwiseAdagrad", {"lr": 0.2, "initial_accumulator_value": 4, "rescale": 2, "clip": 1}),
]


def push_of(rank, step, dtype=np.float64, ids=IDS, most=6):
    """Unsorted ids with repeats, sometimes none; their gradients; and a weight."""
    random = np.random.default_rng((rank, step))
    chosen = random.choice(ids, random.integers(most))
    return chosen, noise((rank, step, 1), (len(chosen), DIM), dtype), 1 + (rank + step) % 3


def test_every_rule_matches_its_reference(cluster):
    cases = [(*rule, dtype) for rule in TABLE_RULES for dtype in (np.float64, np.float32)]
    keys, steps = list(range(len(cases))), 25

    def worker(kv):
        for key, (name, options, dtype) in enumerate(cases):
            rule = getattr(pskv, name)(**options)
            kv.init_table(key, DIM, std=1, dtype=dtype, reduce="mean", optimizer=rule)
        first = kv.pull_rows(keys, [IDS] * len(keys), create=False)
        for step in range(steps):
            for key, (name, options, _) in enumerate(cases):
                if changes := lr_changes(name, options, step):
                    kv.set_lr(changes["lr"], key)
            ids, grads, weight = push_of(kv.rank, step, np.float32)
            each = [grads.astype(dtype) for _, _, dtype in cases]
            kv.push_rows(keys, [ids] * len(keys), each, weight=weight)
        return first, kv.pull_rows(keys, [IDS] * len(keys)), kv.version(keys)

    first, last, versions = cluster.run(worker, workers=3, servers=2)[0]
    assert versions == [steps] * len(cases)
    rounds = [[push_of(rank, step, np.float32) for rank in range(3)] for step in range(steps)]
    for (name, options, dtype), start, rows in zip(cases, first, last):
        table = Table(name, IDS, start, **options)
        for step, pushes in enumerate(rounds):
            table.step(pushes, mean=True, **lr_changes(name, options, step))
        tolerance = 1e-11 if dtype == np.float64 else 2e-5
        assert rows.dtype == dtype
        assert_allclose(rows, table.read(IDS), tolerance, tolerance, err_msg=f"{name} {options}")


MANY_IDS = np.concatenate([IDS, np.arange(3, 2000, dtype=np.uint64) * np.uint64(2**40 + 1)])


def train_two_tables(kv):
    """Each gradient depends on what was pulled, so that one wrong bit would spread."""
    kv.init_table("adam", DIM, seed=5, reduce="mean", optimizer=pskv.Adam(lr=0.1))
    kv.init_table("rowwise", DIM, reduce="mean", optimizer=pskv.RowwiseAdagrad(lr=0.1))
    keys = ["adam", "rowwise"]
    for step in range(12):
        if step == 6:
            kv.set_optimizer(pskv.Adagrad(initial_accumulator_value=1), "adam")
        if step == 7:
            kv.set_optimizer(pskv.Adagrad(initial_accumulator_value=2), "adam")
        ids, grads, weight = push_of(kv.rank, step, np.float32, MANY_IDS, 1500)
        a, b = kv.pull_rows(keys, [ids, ids])
        kv.push_rows(keys, [ids, ids], [grads + b, grads * a], weight=weight)
    return np.array(kv.pull_rows(keys, [MANY_IDS] * 2)).tobytes()


def test_sync_results_are_the_same_bits_on_any_servers(cluster):
    # With small chunks, pushes and pulls go in several parts.
    in_parts = {"PSKV_CHUNK_BYTES": 1024}
    layouts = [(1, {}), (2, {}), (3, {}), (2, {**in_parts, "PSKV_TRANSPORT": "tcp"}), (1, in_parts)]
    jobs = [cluster.start(train_two_tables, 3, servers, env) for servers, env in layouts]
    assert len({result for job in jobs for result in job.finish()}) == 1


def test_the_one_process_store_gives_the_same_bits(cluster):
    with pskv.create("local") as kv:
        assert cluster.run(train_two_tables, workers=1, servers=3) == [train_two_tables(kv)]


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_requests_of_many_megabytes(cluster, transport):
    count, dim = 60_000, 128

    def worker(kv):
        values = (np.arange(count * dim) % 1009).astype(np.float32).reshape(count, dim)
        ids = np.arange(count) * -7
        kv.init_table("t", values=values + kv.rank, ids=ids, optimizer=pskv.Add())
        order = np.random.default_rng(kv.rank).permutation(count)
        kv.push_rows("t", ids[order], values[order])
        twice = np.concatenate([order, order[::5]])
        return np.array_equal(kv.pull_rows("t", ids[twice]), 3 * values[twice])

    assert cluster.run(worker, env={"PSKV_TRANSPORT": transport}) == [True, True]


def test_repeated_ids_travel_once(cluster):
    ids, dim = np.arange(20_000) % 10, 64

    def worker(kv):
        kv.init_table("t", dim, init="zeros", optimizer=pskv.Add())
        kv.push_rows("t", ids, np.ones((len(ids), dim), np.float32))
        return set(kv.pull_rows("t", ids).flat)

    with Proxy(cluster.reserve_port()) as proxy:
        env = {**proxy.server_env, "PSKV_TRANSPORT": "tcp"}
        assert cluster.run(worker, workers=1, env=env) == [{2000}]
        assert 2 * 10 * 4 * dim < proxy.relayed_bytes < ids.nbytes / 4


def test_empty_pushes_complete_the_round_and_carry_their_weight(cluster):
    def worker(kv):
        kv.init_table("t", 1, init="zeros", reduce="mean", optimizer=pskv.Add())
        kv.push_rows("t", *(([7], [[8]]) if kv.rank == 0 else ([], [])), weight=1 + 2 * kv.rank)
        kv.push_rows("t", [], [])
        kv.push_rows("t", [7], [[100]], weight=0)
        return kv.pull_rows("t", [7]).item(), kv.version("t")

    assert cluster.run(worker, servers=3) == [(2, 2)] * 2


def test_workers_with_less_data_sit_out(cluster):
    def worker(kv):
        kv.init_table("t", DIM, init="zeros", dtype="float64", reduce="mean", optimizer=pskv.Adam())
        for epoch in range(2):
            for step in range(3 * kv.rank):
                ids, grads, weight = push_of(kv.rank, 10 * epoch + step)
                kv.push_rows("t", ids, grads, weight=weight)
            kv.barrier()
        return kv.pull_rows("t", IDS)

    table = Table("Adam", IDS, np.zeros((len(IDS), DIM)))
    for step in [*range(6), *range(10, 16)]:
        table.step([push_of(rank, step) for rank in range(3) if step % 10 < 3 * rank], mean=True)
    for rows in cluster.run(worker, workers=3, servers=2):
        assert_allclose(rows, table.read(IDS), atol=1e-14)


def test_every_mode_in_one_job_with_a_sync_dense_key(cluster):
    steps, keys = 40, ["sync", "stale", "async"]

    def worker(kv):
        kv.init("dense", np.zeros(1), optimizer=pskv.Add())
        for key, options in zip(keys, [{}, {"staleness": 2}, {"mode": "async"}]):
            kv.init_table(key, 1, init="zeros", optimizer=pskv.Add(), **options)
        ids = [[kv.rank, 2**64 - 1]] * 3
        for step in range(1, steps + 1):
            ticket = kv.push_rows_async(keys, ids, [[[1], [1]]] * 3, priority=-step)
            rows = kv.pull_rows_async(keys, ids, priority=step)
            assert kv.pushpull("dense", [1]) == 3 * step
            assert [own for (own,), _ in rows.wait()] == [step] * 3
            assert rows.wait()[0][1] == 3 * step
            assert ticket.wait() is None
        kv.barrier()
        return [rows.item() for rows in kv.pull_rows(keys, [-1] * 3)], kv.version(keys)

    assert cluster.run(worker, 3, 2) == [([3 * steps] * 3, [steps, 3 * steps, 3 * steps])] * 3


def test_an_async_table_never_waits_and_a_stale_one_only_past_its_bound(cluster):
    flags = cluster.flags

    def worker(kv):
        kv.init_table("async", 1, init="zeros", optimizer=pskv.Add())
        kv.init_table("stale", 1, init="zeros", optimizer=pskv.Add(), staleness=2)
        if kv.rank == 1:
            flags.wait("ahead")
            return kv.push_rows("stale", [5], [[10]])
        seen = []
        for key in ["async"] * 4 + ["stale"] * 2:
            kv.push_rows(key, [5], [[1]])
            seen.append(kv.pull_rows(key, 5).item())
        kv.push_rows("stale", [5], [[1]])
        ticket = kv.pull_rows_async("stale", 5)
        with pytest.raises(pskv.PendingError):
            ticket.wait(0.3)
        flags.set("ahead")
        return [*seen, ticket.wait().item()]

    assert cluster.run(worker, servers=2, type="dist_async")[0] == [1, 2, 3, 4, 1, 2, 13]


def test_a_value_that_is_not_finite_skips_the_round_on_every_server(cluster):
    ids = np.arange(100)

    def worker(kv):
        kv.init_table("t", 1, init="zeros", optimizer=pskv.SGD(lr=1, momentum=0.5))
        ones = np.ones((100, 1), np.float32)
        kv.push_rows("t", ids, ones)
        # The last would overflow only when its repeats are summed.
        for bad in ([[np.nan], [0]], [[0], [-np.inf]], [[1.5e38]] * 3):
            push = ([3] * len(bad), bad) if kv.rank == 1 else (ids, ones)
            kv.push_rows("t", *push)
            with pytest.raises(pskv.NonFiniteError, match='"t"') as caught:
                kv.pull_rows("t", ids)
            assert_array_equal(caught.value.result, -2 * ones)
        kv.push_rows("t", ids, ones)
        return set(kv.pull_rows("t", ids).flat), kv.version("t")

    assert cluster.run(worker, servers=3) == [({-5}, 2)] * 2


def test_workers_that_declare_a_table_differently_are_told(cluster):
    flags = cluster.flags
    differences = {
        "dim": 5,
        "std": 0.5,
        "seed": 9,
        "init": "zeros",
        "rows": 10,
        "max_bytes": 2**20,
        "dtype": "float64",
    }

    def worker(kv):
        if kv.rank == 0:
            kv.init_table("t", 4)
            flags.set("made")
        else:
            flags.wait("made")
            for name, value in differences.items():
                with pytest.raises(pskv.MismatchError, match='"t"'):
                    kv.init_table("t", **{"dim": 4, name: value})
            with pytest.raises(pskv.MismatchError, match="table"):
                kv.init("t", np.zeros(4, np.float32))
        return kv.pull_rows("t", IDS).tobytes()

    assert len(set(cluster.run(worker))) == 1

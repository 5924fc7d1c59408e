"""Sync results keep the bits that they had in the release, commit 1a3f3de.

The digests come from running this job there, and never from later code. To add a case, install that
commit in an environment OLD that has the test tools, and run this. The record may only gain:

    PATH=OLD/bin:$PATH PYTHONPATH=tests/cluster/support \\
        python tests/cluster/guards/test_released_bits.py
"""

import collections
import hashlib
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import pskv
from harness import Cluster

RECORD = Path(__file__).parents[1] / "stored/sync-digests.txt"
WORKERS, STEPS = 3, 3
SMALL, LARGE = (5, 1037), 600_011  # a large key has several chunks in every dtype
TABLE_IDS, PUSHED_IDS, DIM = 300, 200, 19
# The bits that each dtype holds exactly. Sums of the integers do not overflow.
BITS = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53, "int32": 24, "int64": 53}
FLOATS = [dtype for dtype in BITS if "float" in dtype]
RULES = {
    "Add": pskv.Add(rescale=-0.3, clip=0.1),
    "Assign": pskv.Assign(rescale=1.7),
    "SGD": pskv.SGD(lr=0.1, weight_decay=0.01),
    "SGD with momentum": pskv.SGD(lr=0.1, momentum=0.9, dampening=0.3),
    "SGD with nesterov": pskv.SGD(lr=0.1, momentum=0.9, nesterov=True),
    "Adam": pskv.Adam(lr=0.02, weight_decay=0.1),
    "AdamW": pskv.AdamW(lr=0.02, amsgrad=True),
    "Adagrad": pskv.Adagrad(lr=0.2, lr_decay=0.05, initial_accumulator_value=0.1),
    "RMSprop": pskv.RMSprop(lr=0.02),
    "RMSprop centered": pskv.RMSprop(lr=0.002, momentum=0.5, centered=True),
    "FTRL": pskv.FTRL(lr=0.3, weight_decay=0.7),
}
TABLE_RULES = {"no rule": None, **RULES, "RowwiseAdagrad": pskv.RowwiseAdagrad(lr=0.2)}
COMPRESSIONS = {
    "float16": {"compression": "float16"},
    "bfloat16": {"compression": "bfloat16"},
    "2bit": {"compression": "2bit", "threshold": 0.1},
}


def words(seed, count):
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(8 * count), "<i8")


def numbers(seed, count):
    """An array of each dtype, made with no rounding, and so the same for every NumPy and processor.
    Floats have long mantissas and several exponents, so that the order of a sum shows."""
    drawn, arrays = words(seed, count), {}
    for dtype, bits in BITS.items():
        values = drawn >> (64 - bits)
        if dtype in FLOATS:
            values = values / (np.int64(1) << (bits + (drawn & 7)))
        arrays[dtype] = values.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    return arrays


def dense_cases():
    """Yields a name, a dtype, the sizes of its keys, and their options."""
    both = (*SMALL, LARGE)
    for dtype in BITS:
        for reduce in ("sum", "mean") if dtype in FLOATS else ("sum",):
            yield f"{dtype}, {reduce}", dtype, both, {"reduce": reduce}
    for name, rule in RULES.items():
        for dtype in FLOATS:
            sizes = both if dtype == "float32" and name in ("SGD", "Adam") else SMALL
            for reduce in "sum", "mean":
                yield name, dtype, sizes, {"reduce": reduce, "optimizer": rule}
    for name, options in COMPRESSIONS.items():
        yield f"compression {name}", "float32", both, options
        trained = {**options, "reduce": "mean", "optimizer": RULES["SGD with momentum"]}
        yield f"compression {name}", "float32", SMALL, trained


def steps_of(kv):
    """Yields each step's seed and weight. Rank 1 sits out the last round."""
    for step in range(STEPS - (kv.rank == 1)):
        yield f"rank {kv.rank}, step {step}", (3 + 7 * kv.rank + step) / 10


def train_dense_keys(kv):
    """Yields a case's name with each value that this worker pulls for it."""
    # One call takes many keys. Small keys have calls of their own, as those may be batched.
    calls, first = collections.defaultdict(dict), numbers("first", LARGE)
    for number, (name, dtype, sizes, options) in enumerate(dense_cases()):
        for size in sizes:
            key = f"{name} {number} {size}"
            kv.init(key, first[dtype][:size], **options)
            calls[options.get("reduce"), size == LARGE][key] = name, dtype, size
    for step, (seed, weight) in enumerate(steps_of(kv)):
        gradients = numbers(seed, LARGE)
        for (reduce, _), keys in calls.items():
            values = [gradients[dtype][-size:] for _, dtype, size in keys.values()]
            options = {"weight": weight} if reduce == "mean" else {}
            if step == 1:
                kv.push(list(keys), values, **options)
                pulled = kv.pull(list(keys))
            else:
                pulled = kv.pushpull(list(keys), values, **options)
            yield from zip((name for name, *_ in keys.values()), pulled)
    kv.barrier()


def train_tables(kv):
    """The same for tables. Ids repeat within a push, and between workers."""
    tables = {}
    for name, rule in TABLE_RULES.items():
        for dtype in "float32", "float64":
            for reduce in "sum", "mean":
                key = f"table {name} {dtype} {reduce}"
                kv.init_table(key, DIM, dtype=dtype, reduce=reduce, optimizer=rule, seed=7)
                tables[key] = f"table, {name}", dtype, reduce
    all_ids = words("ids", TABLE_IDS)
    for seed, weight in steps_of(kv):
        ids = all_ids[words(f"ids of {seed}", PUSHED_IDS) % TABLE_IDS]
        gradients = numbers(seed, PUSHED_IDS * DIM)
        for key, (_, dtype, reduce) in tables.items():
            rows = gradients[dtype].reshape(PUSHED_IDS, DIM)
            kv.push_rows(key, ids, rows, weight=weight if reduce == "mean" else None)
        pulled = kv.pull_rows(list(tables), [all_ids] * len(tables))
        yield from zip((name for name, *_ in tables.values()), pulled)
    kv.barrier()


def worker(kv):
    digests = collections.defaultdict(hashlib.sha256)
    for train in train_dense_keys, train_tables:
        for name, value in train(kv):
            assert np.isfinite(value).all(), name  # NaN would hide a difference
            digests[name].update(value.tobytes())
    return {name: digest.digest() for name, digest in digests.items()}


def digests_of_job(cluster, servers, transport):
    ranks = cluster.run(worker, WORKERS, servers, env={"PSKV_TRANSPORT": transport})
    return {
        name: hashlib.sha256(b"".join(rank[name] for rank in ranks)).hexdigest()
        for name in ranks[0]
    }


@pytest.mark.parametrize(("servers", "transport"), [(1, "auto"), (3, "tcp")])
def test_sync_results_have_the_bits_of_the_release(cluster, servers, transport):
    recorded = dict(line.split(maxsplit=1)[::-1] for line in RECORD.read_text().splitlines())
    assert digests_of_job(cluster, servers, transport) == recorded


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder))
        try:
            digests = digests_of_job(cluster, 1, "auto")
        finally:
            cluster.clean_up()
    RECORD.write_text("".join(f"{digests[name]} {name}\n" for name in sorted(digests)))

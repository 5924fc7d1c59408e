"""Rows a second from ShardDataset, beside pyarrow alone, on one thread. It needs both installed."""

import statistics
import tempfile
import time

import numpy as np
import torch  # before pyarrow, whose libstdc++ is too old for conda's PyTorch

# isort: split
import pyarrow as pa
from pyarrow import parquet

import pskv.torch

ROWS, GROUP_ROWS, BATCH_SIZE, TURNS = 2_000_000, 100_000, 1024, 5


def write(path):
    rng = np.random.default_rng(0)
    columns = {f"id{n}": rng.integers(2**62, size=ROWS) for n in range(4)}
    columns |= {f"x{n}": rng.random(ROWS, np.float32) for n in range(4)}
    columns |= {f"s{n}": pa.array(rng.integers(10**6, size=ROWS)).cast("string") for n in range(2)}
    offsets = np.cumsum([0, *rng.integers(11, size=ROWS)])
    columns["bag"] = pa.ListArray.from_arrays(offsets, rng.integers(2**62, size=offsets[-1]))
    parquet.write_table(pa.table(columns), path, GROUP_ROWS)


def main(path):
    def ours(**options):
        return pskv.torch.ShardDataset(path, num_parts=1, part_index=0, **options)

    write(path)
    strings = parquet.read_table(path, columns=["s0"])["s0"]
    ways = {
        "pyarrow": lambda: parquet.ParquetFile(path).iter_batches(BATCH_SIZE, use_threads=False),
        "in order": lambda: ours(batch_size=BATCH_SIZE),
        "shuffled": lambda: ours(batch_size=BATCH_SIZE, seed=0),
        "hash_ids of one column": lambda: [pskv.hash_ids(strings)],
    }
    seconds = {name: [] for name in ways}
    for _ in range(TURNS):
        for name, way in ways.items():
            start = time.process_time()
            for _ in way():
                pass
            seconds[name].append(time.process_time() - start)
    for name, times in seconds.items():
        print(f"{name}: {ROWS / statistics.median(times) / 1e6:.1f} million rows a second")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        main(f"{folder}/clicks.parquet")

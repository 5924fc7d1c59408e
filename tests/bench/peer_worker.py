"""A worker of gloo, Open MPI or MXNet: `peer_worker.py KIND SOCKET`.

Importing these takes seconds, so a worker stays, and takes orders over a Unix socket, on which it
sleeps while others are timed. Timing follows `pskv-worker bench`: a warm-up, blocks of steps, the
slowest worker's time, the median block, and checks off the clock.
"""

import collections
import json
import os
import socket
import statistics
import sys
import time

import numpy as np

from workloads import ROW_FLOATS, STEP_ROWS, TABLE_ROWS, WORKLOADS

BLOCKS = 5


class AllReduce:
    """Sums one flat buffer in place, by buckets. Nothing is copied into it or out of it."""

    def prepare(self, workload, bucket_bytes):
        flat = np.ones(sum(workload.key_floats), np.float32)
        buckets = [self.wrap(b) for b in np.split(flat, range(0, flat.size, bucket_bytes // 4))[1:]]

        def check():
            flat.fill(self.rank + 1)
            self.reduce(buckets)
            assert (flat == self.size * (self.size + 1) / 2).all(), "wrong sum"

        return lambda: self.reduce(buckets), check


class Gloo(AllReduce):
    def __init__(self):
        import torch
        import torch.distributed as dist

        self.torch, self.dist, self.wrap = torch, dist, torch.from_numpy
        dist.init_process_group("gloo")
        self.rank, self.size, self.barrier = dist.get_rank(), dist.get_world_size(), dist.barrier

    def reduce(self, buckets):
        for work in [self.dist.all_reduce(bucket, async_op=True) for bucket in buckets]:
            work.wait()

    def prepare_sparse(self):
        """As DistributedDataParallel does it: every worker holds and updates the whole table."""
        torch = self.torch
        torch.manual_seed(self.rank)
        table = torch.zeros(TABLE_ROWS, ROW_FLOATS)
        optimizer = torch.optim.Adagrad([table], lr=0.5)
        gradients, rows = torch.ones(2, STEP_ROWS, ROW_FLOATS)
        drawn = collections.deque([torch.randint(TABLE_ROWS, (1, STEP_ROWS))], maxlen=2)

        def step():
            drawn.append(torch.randint(TABLE_ROWS, (1, STEP_ROWS)))
            table.grad = torch.sparse_coo_tensor(drawn[0], gradients, table.shape)
            self.dist.all_reduce(table.grad)
            optimizer.step()
            torch.index_select(table, 0, drawn[1][0], out=rows)

        def check():
            assert (table[drawn[0][0]] < -0.49).all(), "rows were not updated"

        return step, check


class Mpi(AllReduce):
    def __init__(self):
        from mpi4py import MPI

        self.world, self.in_place = MPI.COMM_WORLD, MPI.IN_PLACE
        self.rank, self.size, self.barrier = self.world.rank, self.world.size, self.world.Barrier
        self.wrap = lambda array: [array, MPI.FLOAT]

    def reduce(self, buckets):
        for bucket in buckets:
            self.world.Allreduce(self.in_place, bucket)


class Mxnet:
    def __init__(self):
        import mxnet

        self.mx, self.kv = mxnet, mxnet.kv.create("dist_sync")
        self.rank, self.size, self.barrier = self.kv.rank, self.kv.num_workers, self.kv._barrier
        self.keys = {}

    def _init(self, name, make_values):
        if name not in self.keys:  # a key can be neither made twice nor removed
            values, first = make_values(), sum(map(len, self.keys.values()))
            self.keys[name] = list(range(first, first + len(values)))
            self.kv.init(self.keys[name], values)
        return self.keys[name]

    def prepare(self, workload, fused):
        """In place, which saves MXNet a copy."""
        nd = self.mx.nd
        sums = [nd.ones(size) for size in workload.key_floats]
        keys = self._init(workload.name, lambda: sums)

        def step():
            if fused:
                self.kv.pushpull(keys, sums)
            else:
                self.kv.push(keys, sums)
                self.kv.pull(keys, out=sums)
            nd.waitall()

        def check():
            for array in sums:
                array[:] = self.rank + 1
            step()
            expected = self.size * (self.size + 1) / 2
            assert all((array.asnumpy() == expected).all() for array in sums), "wrong sum"

        return step, check

    def prepare_sparse(self):
        nd, shape = self.mx.nd, (TABLE_ROWS, ROW_FLOATS)

        def make_table():
            self.kv.set_optimizer(self.mx.optimizer.AdaGrad(learning_rate=0.5))
            return [nd.ones(shape).tostype("row_sparse")]

        (key,) = self._init("sparse", make_table)
        gradients, rows = nd.ones((STEP_ROWS, ROW_FLOATS)), nd.sparse.zeros("row_sparse", shape)
        random = np.random.default_rng(self.rank)

        def draw():
            ids = np.sort(random.choice(TABLE_ROWS, STEP_ROWS, replace=False, shuffle=False))
            return nd.array(ids, dtype=np.int64)

        drawn = collections.deque([draw()], maxlen=2)

        def step():
            drawn.append(draw())
            self.kv.push(key, nd.sparse.row_sparse_array((gradients, drawn[0]), shape=shape))
            self.kv.row_sparse_pull(key, out=rows, row_ids=drawn[1])
            nd.waitall()

        def check():
            self.kv.row_sparse_pull(key, out=rows, row_ids=drawn[0])
            found = rows.data.asnumpy()
            assert len(found) == STEP_ROWS and (found < 0.51).all(), "rows were not updated"

        return step, check


def obey(peer, workload, steps, tuning):
    sparse = workload == "sparse"
    step, check = peer.prepare_sparse() if sparse else peer.prepare(WORKLOADS[workload], tuning)
    count = min(steps, BLOCKS)
    length = steps // count
    blocks_us = []
    for _ in range(1 + count):
        peer.barrier()
        start = time.monotonic()
        for _ in range(length):
            step()
        blocks_us.append([start * 1e6, time.monotonic() * 1e6])
    peer.barrier()
    check()
    return {"blocks_us": blocks_us[1:], "steps_in_block": length}


def slowest_median(results):
    """The runner's part: one figure from every worker's blocks."""
    spans_us = zip(*([end - start for start, end in r["blocks_us"]] for r in results))
    return statistics.median(map(max, spans_us)) / 1000 / results[0]["steps_in_block"]


def main(kind, path):
    peer = {"gloo": Gloo, "mpi": Mpi, "mxnet": Mxnet}[kind]()
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(path)
        lines = link.makefile("rw")
        print(os.getpid(), file=lines, flush=True)
        for line in lines:
            print(json.dumps(obey(peer, **json.loads(line))), file=lines, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

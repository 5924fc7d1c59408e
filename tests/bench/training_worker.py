"""A worker of the end-to-end benchmarks: `training_worker.py EXPERIMENT REPEATS [DATA]`.

It is in a pskv job and a gloo group at once, so that the contenders can take turns. Rank 0 prints
each one's runs as JSON.
"""

import functools
import gzip
import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import pskv.torch
from figures import rotations

sys.path.append(str(Path(__file__).parents[2] / "docs/examples"))
import recommender

WIDTH, LAYERS, BATCH = 512, 8, 192
USERS, ITEMS, TAGS, CLICKS = 500_000, 100_000, 1000, 1024


def make_step(model, optimizers, loss_of):
    def step():
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss_of(model).backward()
        for optimizer in optimizers:
            optimizer.step()

    return step


def layer_by_layer(kv, model, loss_of, name, with_priority):
    """The servers step, and a layer waits for its weights only when the next pass reaches it."""
    tickets = {}

    def send(key, priority, parameter):
        gradient, parameter.grad = parameter.grad, None
        tickets[key] = kv.pushpull_async(key, gradient, out=parameter.data, priority=priority)

    def await_keys(keys, *_):
        for key in keys:
            if key in tickets:
                tickets.pop(key).wait()

    for index, layer in enumerate(model):
        own = {f"{name}/{index}.{kind}": each for kind, each in layer.named_parameters()}
        layer.register_forward_pre_hook(functools.partial(await_keys, own))
        for key, parameter in own.items():
            kv.init(key, parameter.data, reduce="mean", optimizer=pskv.SGD(lr=0.01))
            hook = functools.partial(send, key, -index * with_priority)
            parameter.register_post_accumulate_grad_hook(hook)
    return make_step(model, [], loss_of)


def dense_contenders(kv):
    inputs, labels = torch.randn(BATCH, WIDTH), torch.randint(WIDTH, (BATCH,))

    def new_model():
        torch.manual_seed(0)
        pairs = ((nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(LAYERS))
        return nn.Sequential(*itertools.chain(*pairs))[:-1]

    def loss_of(model):
        return functional.cross_entropy(model(inputs), labels)

    def alone(model):
        return make_step(model, [torch.optim.SGD(model.parameters(), lr=0.01)], loss_of)

    def ddp(megabytes, backend):
        options = {"bucket_cap_mb": megabytes, "gradient_as_bucket_view": True}
        group = dist.new_group(backend=backend)
        return alone(DistributedDataParallel(new_model(), process_group=group, **options))

    def wrapped(**options):
        model = new_model()
        sgd = torch.optim.SGD(model.parameters(), lr=0.01)
        return make_step(
            model, [pskv.torch.DistributedOptimizer(sgd, model, kv, **options)], loss_of
        )

    return {
        "no exchange": alone(new_model()),
        **{
            f"DDP on {backend}, buckets of {megabytes} MiB": ddp(megabytes, backend)
            # Another commit, which the benchmark is set against, may lack the back end.
            for backend in ("gloo", "pskv")
            if backend in dist.Backend.backend_list
            for megabytes in (1, 25)
        },
        "pskv": wrapped(),
        "pskv, no overlap": wrapped(overlap=False),
        "pskv, on servers": wrapped(on_servers=True),
        "pskv, by layer": layer_by_layer(kv, new_model(), loss_of, "plain", False),
        "pskv, by layer with priority": layer_by_layer(kv, new_model(), loss_of, "first", True),
    }


def recommender_contenders(kv):
    dim = recommender.DIM = 64
    torch.manual_seed(kv.rank)

    def draw():
        users, items = torch.randint(USERS, (CLICKS,)), torch.randint(ITEMS, (CLICKS,))
        return users, items, torch.randint(TAGS, (CLICKS, 3))

    def loss_for(model, features):
        clicks = (features[0] % 2).float()
        return functional.binary_cross_entropy_with_logits(model(*features), clicks)

    kinds = (nn.Embedding, USERS), (nn.Embedding, ITEMS), (nn.EmbeddingBag, TAGS)
    copied = recommender.Recommender(*(kind(rows, dim, sparse=True) for kind, rows in kinds))
    optimizers = [
        torch.optim.Adagrad([table.weight for table in [*copied.children()][:3]], lr=0.2),
        torch.optim.Adam(copied.tower.parameters(), lr=0.01),
    ]
    options = {"optimizer": pskv.Adagrad(lr=0.2)}
    served = recommender.Recommender(
        *(
            getattr(pskv.torch, kind.__name__)(rows, dim, kv, f"{rows} rows", **options)
            for kind, rows in kinds
        )
    )
    adam = pskv.torch.DistributedOptimizer(
        torch.optim.Adam(served.parameters(), lr=0.01), served, kv
    )
    batches = itertools.pairwise(iter(draw, None))

    def prefetching(model):
        features, following = next(batches)
        loss = loss_for(model, features)
        for table, ids in zip(model.children(), following):
            table.prefetch(ids)
        return loss

    return {
        "DDP on gloo": make_step(
            DistributedDataParallel(copied), optimizers, lambda m: loss_for(m, draw())
        ),
        "pskv": make_step(served, [adam], prefetching),
    }


def time_steps(kv, contenders, repeats, steps):
    runs = {name: [] for name in contenders}
    for name in rotations(contenders, 1 + repeats):
        kv.barrier()
        contenders[name]()  # it starts as the others will, with a step in flight if that is its way
        start = time.perf_counter()
        for _ in range(steps if runs[name] else 1):
            contenders[name]()
        slowest = torch.tensor(time.perf_counter() - start)
        kv.barrier()
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        runs[name].append({"steps_per_s": steps / slowest.item()})
    return {name: own[1:] for name, own in runs.items()}


class Straggling:
    """Softmax regression on Fashion-MNIST's test images, with sleep for the arithmetic's time."""

    STEPS, STEP_S, DELAY_S, BATCH = 100, 0.004, 0.012, 32

    def __init__(self, kv, folder):
        def read(name, header):
            return np.frombuffer(gzip.decompress((Path(folder) / name).read_bytes()), np.uint8)[
                header:
            ]

        self.kv = kv
        images = read("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 784) / np.float32(255)
        self.images, self.labels = images - images.mean(0), read("t10k-labels-idx1-ubyte.gz", 8)

    def _chances(self, weights, rows):
        scores = np.exp(self.images[rows] @ weights)
        return scores / scores.sum(1, keepdims=True)

    def loss(self, weights):
        rows = np.arange(2000)
        return float(-np.log(self._chances(weights, rows)[rows, self.labels[rows]]).mean())

    def train(self, staleness, is_fixed):
        kv, key = self.kv, f"w {staleness} {is_fixed}"
        weights = np.zeros((784, 10), np.float32)
        options = {"mode" if isinstance(staleness, str) else "staleness": staleness}
        kv.init(key, weights, optimizer=pskv.SGD(lr=0.01), **options)
        stragglers = np.random.default_rng(0).integers(
            1 if is_fixed else kv.num_workers, size=self.STEPS
        )
        batches = np.random.default_rng(kv.rank).integers(
            len(self.labels), size=(self.STEPS, self.BATCH)
        )
        kv.barrier()
        start, idle_s, seen = time.perf_counter(), 0, []
        for straggler, rows in zip(stragglers, batches):
            errors = self._chances(weights, rows) - np.eye(10, dtype=np.float32)[self.labels[rows]]
            gradient = self.images[rows].T @ errors / self.BATCH
            time.sleep(self.STEP_S + self.DELAY_S * (straggler == kv.rank))
            before = time.perf_counter()
            weights = kv.pushpull(key, gradient)
            idle_s += time.perf_counter() - before
            seen.append((time.perf_counter() - start, weights))
        idle_s, all_s = pskv.torch.all_sum(kv, idle_s, seen[-1][0])
        losses = [(at_s, self.loss(weights)) for at_s, weights in seen if kv.rank == 0]
        return {"idle": idle_s / all_s, "losses": losses}

    def run(self):
        return {
            pattern: {
                str(s): self.train(s, pattern == "fixed")
                for s in ("sync", 0, 1, 2, 4, 8, 16, "async")
            }
            for pattern in ("random", "fixed")
        }


def main(experiment, repeats, *data):
    with pskv.create("dist_sync") as kv:
        dist.init_process_group("gloo", rank=kv.rank)
        if experiment == "straggler":
            results = Straggling(kv, *data).run()
        elif experiment == "dense":
            results = time_steps(kv, dense_contenders(kv), int(repeats), steps=6)
        else:
            results = time_steps(kv, recommender_contenders(kv), int(repeats), steps=10)
        dist.destroy_process_group()
        if kv.rank == 0:
            print(json.dumps(results), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

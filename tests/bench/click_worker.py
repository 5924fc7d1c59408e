"""A worker of the click model's benchmark: `click_worker.py ORDER`, which is JSON (see main).

It is in a pskv job and a gloo group at once, so that the contenders can take turns. Rank 0 prints
each one's runs as JSON. Tables start as zeros and all see the same batches, so every contender that
trains one model must end at the same loss.
"""

import functools
import gc
import itertools
import json
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import pskv.torch
from figures import rotations
from workloads import BAG_SIZES

HIDDEN, TOWER_LR, ROWS_LR, EPS = 64, 0.05, 0.01, 1e-8
SCATTER = 104_729  # a prime
LOSS_TOLERANCE = 1e-3
LIFE = {"min_count": 3, "missing": "zeros", "dtype": torch.bfloat16}
SHORT_TTL, LONG_TTL = 100, 100_000


class Clicks:
    """The model's sizes, and one worker's batches."""

    def __init__(self, kv, dim, batch, copies, rows):
        self.kv, self.dim, self.batch, self.rows = kv, dim, batch, rows
        self.sizes = {f"f{i}": size for i, size in enumerate(BAG_SIZES * copies)}
        self.width = len(self.sizes) * dim
        self.lengths = torch.tensor([*self.sizes.values()]).repeat_interleave(batch)
        self.offsets = [torch.arange(batch) * size for size in self.sizes.values()]

    def draw(self, step):
        """All features' ids, one feature after another, and the labels."""
        generator = torch.Generator().manual_seed(1000 * step + self.kv.rank)
        uniform = torch.rand(int(self.lengths.sum()), generator=generator, dtype=torch.float64)
        ids = (self.rows**uniform).long() * SCATTER % self.rows
        return ids, (ids[: self.batch] % 2).float()

    def by_feature(self, ids):
        parts = ids.split([self.batch * size for size in self.sizes.values()])
        return dict(zip(self.sizes, zip(parts, self.offsets)))

    def model(self, tables, look_up):
        torch.manual_seed(0)
        return Model(tables, look_up, self.width)


class Model(nn.Module):
    def __init__(self, tables, look_up, width):
        super().__init__()
        self.tables, self.look_up = tables, look_up
        self.tower = nn.Sequential(nn.Linear(width, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))

    def forward(self, features):
        return self.tower(self.look_up(self.tables, features)).squeeze(1)


class Contender:
    """`arrange` turns ids into the model's input, off the clock, as a data loader would."""

    def __init__(self, clicks, model, optimizer, arrange, prefetch=None):
        self.clicks, self.model, self.optimizer = clicks, model, optimizer
        self.arrange, self.prefetch = arrange, prefetch
        self.steps, self.loss = 0, None

    def step(self, features, labels, following):
        self.optimizer.zero_grad()
        loss = functional.binary_cross_entropy_with_logits(self.model(features), labels)
        if self.prefetch:
            self.prefetch(following)
        loss.backward()
        self.optimizer.step()
        self.loss = loss.item()

    def run(self, steps):
        """The first step is not timed, so that each of the others has one pull."""
        drawn = map(self.clicks.draw, range(self.steps, self.steps + steps + 2))
        batches = [(self.arrange(ids), labels) for ids, labels in drawn]
        self.steps += steps + 1
        times = []
        dist.barrier()
        for batch, (following, _) in itertools.pairwise(batches):
            self.step(*batch, following)
            times.append(time.monotonic())
        slowest = torch.tensor(times[-1] - times[0])
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        block_us = [times[0] * 1e6, times[-1] * 1e6]
        return {"ms_per_step": 1000 * slowest.item() / steps, "blocks_us": [block_us]}


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=TOWER_LR)


def no_lookups(clicks):
    rows = torch.randn(clicks.batch, clicks.width) / 100
    model = clicks.model(None, lambda *_: rows.detach().requires_grad_())
    return Contender(clicks, model, sgd(model.parameters()), lambda ids: None)


def fbgemm(clicks):
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    table = clicks.rows, clicks.dim, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
    tables = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [table] * len(clicks.sizes),
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=ROWS_LR,
        eps=EPS,
    )
    tables.init_embedding_weights_uniform(0, 0)
    offsets = functional.pad(clicks.lengths.cumsum(0), (1, 0))
    model = clicks.model(tables, lambda own, ids: own(ids, offsets))
    return Contender(clicks, model, sgd(model.tower.parameters()), lambda ids: ids)


def torchrec_sharded(clicks, sharding):
    import torchrec
    from torchrec.distributed import planner
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

    configs = [
        torchrec.EmbeddingBagConfig(
            clicks.rows, clicks.dim, name, feature_names=[name], init_fn=nn.init.zeros_
        )
        for name in clicks.sizes
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    torchrec.optim.apply_optimizer_in_backward(
        torchrec.optim.RowWiseAdagrad, tables.parameters(), {"lr": ROWS_LR, "eps": EPS}
    )
    model = clicks.model(tables, lambda own, features: own(features).values())
    constraints = {
        name: planner.ParameterConstraints([sharding], ["fused"], pooling_factors=[size])
        for name, size in clicks.sizes.items()
    }
    sharders = [EmbeddingBagCollectionSharder()]
    plan = planner.EmbeddingShardingPlanner(
        planner.Topology(dist.get_world_size(), "cpu"), clicks.batch, constraints=constraints
    ).collective_plan(model, sharders, dist.group.WORLD)
    sharded = torchrec.distributed.DistributedModelParallel(
        model, device=torch.device("cpu"), plan=plan, sharders=sharders
    )

    def arrange(ids):
        return torchrec.KeyedJaggedTensor([*clicks.sizes], ids, lengths=clicks.lengths).sync()

    # The features come back in the order of their shards, so the first layer's columns follow.
    with torch.no_grad():
        names = sharded.module.tables(arrange(clicks.draw(0)[0])).keys()
        columns = model.tower[0].weight.view(HIDDEN, -1, clicks.dim)
        columns.copy_(columns[:, [*map([*clicks.sizes].index, names)]])
    return Contender(clicks, sharded, sgd(model.tower.parameters()), arrange)


def torchrec_best(clicks, steps):
    """The sharding that is fastest in a trial. TorchRec has no row-wise one for the CPU."""
    trials = {}
    for sharding in "table_wise", "column_wise":
        contender = torchrec_sharded(clicks, sharding)
        trials[sharding] = min(contender.run(steps)["ms_per_step"] for _ in range(2))
        del contender
        gc.collect()
    contender = torchrec_sharded(clicks, min(trials, key=trials.get))
    contender.trials = trials
    return contender


def pskv_bags(clicks, prefix, **options):
    """Unless the options say otherwise, every row exists from the start, as in the others."""
    kv, rule = clicks.kv, pskv.RowwiseAdagrad(lr=ROWS_LR, eps=EPS)
    zeros = torch.zeros(clicks.rows, clicks.dim)
    options = {"mode": "sum", "optimizer": rule, "weight": zeros, **options}
    return {
        name: pskv.torch.EmbeddingBag(*zeros.shape, kv, f"{prefix}/{name}", **options).float()
        for name in clicks.sizes
    }


def wrapped(clicks, model, prefetch=None):
    optimizer = pskv.torch.DistributedOptimizer(sgd(model.parameters()), model, clicks.kv)
    return Contender(clicks, model, optimizer, clicks.by_feature, prefetch)


def collection(clicks, prefetches, **options):
    bags = pskv_bags(clicks, f"{len(clicks.sizes)} {prefetches} {options.get('ttl')}", **options)
    tables = pskv.torch.EmbeddingCollection(bags, concat=True)
    model = clicks.model(tables, lambda own, features: own(features))
    return wrapped(clicks, model, tables.prefetch if prefetches else None)


def churning(clicks):
    """It starts empty, and trains off the clock until rows expire as fast as they come."""
    contender = collection(clicks, True, **LIFE, ttl=SHORT_TTL, weight=None, std=0.01)
    for _ in range(2 * SHORT_TTL // 20):
        contender.run(20)
    return contender


def modules(clicks):
    def look_up(bags, features):
        return torch.cat([bags[name](*given) for name, given in features.items()], dim=1)

    return wrapped(clicks, clicks.model(nn.ModuleDict(pskv_bags(clicks, "modules")), look_up))


def check_losses(contenders):
    losses = {name: each.loss for name, each in contenders.items()}
    others = {"no lookups", "fbgemm", "ten times", "churning"}
    alike = [losses[name] for name in losses.keys() - others]
    assert max(alike) - min(alike) < LOSS_TOLERANCE, f"the contenders disagree: {losses}"


def main(names, dim, batch, rows, repeats, steps):
    with pskv.create("dist_sync") as kv:
        dist.init_process_group("gloo", rank=kv.rank)
        clicks = Clicks(kv, dim, batch, 1, rows)
        makers = {
            "no lookups": no_lookups,
            "fbgemm": fbgemm,
            "torchrec": functools.partial(torchrec_best, steps=max(2, steps // 2)),
            "collection": functools.partial(collection, prefetches=True),
            "unprefetched": functools.partial(collection, prefetches=False),
            "modules": modules,
            "churning": churning,
            "lasting": functools.partial(collection, prefetches=True, **LIFE, ttl=LONG_TTL),
            "ten times": lambda _: collection(Clicks(kv, dim, batch, 10, rows), prefetches=True),
        }
        contenders = {name: makers[name](clicks) for name in names}
        gc.collect()
        gc.freeze()
        runs = {name: [] for name in names}
        for name in rotations(names, 1 + repeats):
            runs[name].append(contenders[name].run(steps))
        check_losses(contenders)
        dist.destroy_process_group()
        if kv.rank == 0:
            trials = getattr(contenders.get("torchrec"), "trials", None)
            timed = {name: own[1:] for name, own in runs.items()}
            print(json.dumps({"runs": timed, "trials": trials}), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

"""EmbeddingCollection against torch.nn's modules: collection.py WHERE.

WHERE is `cpu`, `cuda`, or `as-cuda`, which takes the way of a GPU with tensors on the CPU.
"""

import contextlib
import functools
import hashlib
import itertools
import random
import sys
from unittest import mock

import checks
import pytest
import torch
from checks import assert_close, new_key, seeded
from living import Living, first_values
from torch import nn, optim
from torch.nn import functional

import pskv
from pskv.torch import DistributedOptimizer, EmbeddingCollection

WHERE = sys.argv[1]
DEVICE = "cuda" if WHERE == "cuda" else "cpu"
ROWS, PADDING = 30, 3
DIMS = {"a": 4, "b": 16, "c": 5, "frozen": 3}
# Each one's table, kind and options.
FEATURES = {
    "item": ("a", "Embedding", {"padding_idx": PADDING}),
    "tags": ("b", "EmbeddingBag", {"mode": "sum", "padding_idx": PADDING}),
    "history": ("a", "EmbeddingBag", {"mode": "mean", "padding_idx": PADDING}),
    "best": ("c", "EmbeddingBag", {"mode": "max", "include_last_offset": True}),
    "pairs": ("b", "EmbeddingBag", {"mode": "sum"}),
    "type": ("frozen", "Embedding", {}),
}
WIDTH = sum(DIMS[table] for table, *_ in FEATURES.values())

refused = functools.partial(pytest.raises, pskv.ArgumentError)
tensor = functools.partial(torch.tensor, device=DEVICE)


def samples(rank, step):
    """Bags may be empty, and so may all of a worker's."""
    rng = random.Random(1000 * rank + step)

    def ids(count):
        return [rng.choice([PADDING, rng.randrange(5), rng.randrange(ROWS)]) for _ in range(count)]

    def sample():
        longest = 0 if (rank + step) % 4 == 0 else 5
        bags = {name: ids(rng.randint(0, longest)) for name in ("tags", "history", "best")}
        weights = [rng.uniform(-1, 1) for _ in bags["tags"]]
        single = dict(zip(("item", "type"), ids(2)))
        return {**bags, **single, "pairs": ids(2), "weights": weights, "target": rng.random()}

    return [sample() for _ in range(2 + (2 * rank + step) % 5)]


def collate(batch):
    def flat(name, dtype=torch.int64):
        return tensor([each for sample in batch for each in sample[name]], dtype=dtype)

    def offsets(name, dtype=torch.int64):
        return tensor([0, *itertools.accumulate(len(each[name]) for each in batch)], dtype=dtype)

    features = {name: tensor([each[name] for each in batch]) for name in ("item", "pairs", "type")}
    features["tags"] = flat("tags"), offsets("tags")[:-1], flat("weights", torch.float64)
    features["history"] = flat("history"), offsets("history")[:-1]
    features["best"] = flat("best", torch.int32), offsets("best", torch.int32)
    return features, tensor([each["target"] for each in batch])


class Separate(nn.Module):
    def __init__(self, modules):
        super().__init__()
        self.each = nn.ModuleList(modules.values())

    def forward(self, features):
        given = (features[name] for name in FEATURES)
        arguments = (each if isinstance(each, tuple) else (each,) for each in given)
        return dict(zip(FEATURES, (module(*own) for module, own in zip(self.each, arguments))))


class Model(nn.Module):
    """It trains the weights of its tags too."""

    def __init__(self, tables):
        super().__init__()
        self.tables, self.top = tables, seeded(lambda: nn.Linear(WIDTH, 1), 1).to(DEVICE)
        self.emphasis = nn.Parameter(tensor(1.5))

    def forward(self, features):
        ids, offsets, weights = features["tags"]
        rows = self.tables({**features, "tags": (ids, offsets, weights * self.emphasis)})
        rows = torch.cat([*rows.values()], dim=1) if isinstance(rows, dict) else rows
        return self.top(rows.tanh()).squeeze(1)


class Pair:
    """The same model with a collection and with torch's modules."""

    def __init__(self, kv, concat=True):
        self.kv, self.keys = kv, {table: new_key() for table in DIMS}
        first = seeded(lambda: {table: torch.randn(ROWS, dim) for table, dim in DIMS.items()})
        self.weights = {name: nn.Parameter(each.to(DEVICE).clone()) for name, each in first.items()}
        ours, theirs = {}, {}
        for name, (table, kind, options) in FEATURES.items():
            shape = ROWS, DIMS[table]
            ours[name] = getattr(pskv.torch, kind)(
                *shape, kv, self.keys[table], weight=first[table], device=DEVICE, **options
            )
            theirs[name] = getattr(nn, kind)(*shape, **options)
            theirs[name].weight = self.weights[table]
        for each in ours, theirs:
            each["type"].requires_grad_(False)
        self.first = first
        self.tables = EmbeddingCollection(ours, concat=concat)
        self.model, self.serial = Model(self.tables), Model(Separate(theirs))

    def rows(self, table):
        return torch.from_numpy(self.kv.pull_rows(self.keys[table], range(ROWS)))

    def assert_alike(self, what):
        for table, weight in self.weights.items():
            assert_close(self.rows(table), weight.detach().cpu(), f"{table}: {what}")
            assert torch.equal(self.rows(table), self.first[table]) == (table == "frozen")
        for name in "emphasis", "top.weight":
            assert_close(self.model.get_parameter(name), self.serial.get_parameter(name), what)


def sgd(model):
    return optim.SGD(model.parameters(), lr=0.3)


def adagrad(model):
    return optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.1)


def compare(kv, make, *, concat, prefetch, scaled, accumulates, compiled=False, **mode):
    """Over two uneven epochs, with a scheduler. With `scaled`, one worker's step overflows."""

    def make_batch(ranks, step):
        features, targets = collate([each for rank in ranks for each in samples(rank, step)])
        return features, targets * (torch.inf if scaled and step == 2 and 0 in ranks else 1)

    def train(model, optimizer, scheduler, scaler, ranks, step):
        features, targets = make_batch(ranks, step)
        optimizer.zero_grad()
        share = 1.0
        if isinstance(optimizer, DistributedOptimizer):
            optimizer.set_weight(len(targets))
            if accumulates:
                share = 0.25
                with optimizer.no_sync():
                    scaler.scale(0.75 * checks.loss_of(model, features, targets)).backward()
        loss = checks.loss_of(model, features, targets)
        if prefetch and isinstance(optimizer, DistributedOptimizer):
            pair.tables.prefetch(make_batch(ranks, step + 1)[0])
        scaler.scale(share * loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()

    def equip(model, optimizer):
        scaler = torch.amp.GradScaler(DEVICE, growth_interval=2, enabled=scaled)
        return model, optimizer, optim.lr_scheduler.StepLR(optimizer, 2, 0.8), scaler

    pair = Pair(kv, concat)
    model = torch.compile(pair.model, backend="aot_eager", dynamic=True) if compiled else pair.model
    ours = equip(model, DistributedOptimizer(make(model), model, kv, **mode))
    theirs = equip(pair.serial, make(pair.serial))
    for step in range(10):
        here = [rank for rank in range(kv.num_workers) if step % 5 < 5 - rank]
        if kv.rank in here:
            train(*ours, [kv.rank], step)
        train(*theirs, here, step)
        if step % 5 == 4:
            ours[1].join(*ours[2:])
    assert ours[1].steps == 10 - scaled
    pair.assert_alike(f"{make.__name__} {concat=} {prefetch=} {scaled=} {accumulates=} {mode}")
    return pair


def check_training_matches_one_process(kv):
    digest = hashlib.sha256()
    names = "concat", "prefetch", "scaled", "accumulates", "on_servers"
    for chosen in itertools.product((False, True), repeat=len(names)):
        pair = compare(kv, adagrad if sum(chosen) % 2 else sgd, **dict(zip(names, chosen)))
        for table in DIMS:
            digest.update(pair.rows(table).numpy().tobytes())
        digest.update(pair.model.top.weight.detach().cpu().numpy().tobytes())
    print("digest", digest.hexdigest())


def check_compiled(kv):
    for each in False, True:
        compare(
            kv, adagrad, concat=each, prefetch=True, scaled=each, accumulates=each, compiled=True
        )
        torch.compiler.reset()


def check_a_step_is_one_exchange_with_prefetch_and_two_without(kv):
    pair = Pair(kv)
    optimizer = DistributedOptimizer(sgd(pair.model), pair.model, kv)
    for prefetches in False, True:
        counts = []
        for step in range(3):
            with mock.patch.object(kv, "_exchange_rows", wraps=kv._exchange_rows) as exchange:
                loss = checks.loss_of(pair.model, *collate(samples(kv.rank, step)))
                loss.backward()
                if prefetches:
                    pair.tables.prefetch(collate(samples(kv.rank, step + 1))[0])
                optimizer.step()
            counts.append(exchange.call_count)
        assert counts == ([2, 1, 1] if prefetches else [2, 2, 2])


def check_an_unused_prefetch_is_fetched_twice_and_is_right_if_it_is_used_late(kv):
    pair = Pair(kv)
    ours, theirs = DistributedOptimizer(sgd(pair.model), pair.model, kv), sgd(pair.serial)
    features, labels = collate(samples(0, 0))
    pair.tables.prefetch(collate(samples(0, 0)[:-1])[0])
    carried = []
    for _ in range(4):
        for model, optimizer in (pair.serial, theirs), (pair.model, ours):
            optimizer.zero_grad()
            checks.loss_of(model, features, labels).backward()
        theirs.step()
        with mock.patch.object(kv, "_exchange_rows", wraps=kv._exchange_rows) as exchange:
            ours.step()
        carried.append(len(exchange.call_args.args[1]))
    assert carried == [1, 1, 0, 0]
    late, _ = collate(samples(0, 0)[:-1])
    assert_close(pair.model(late), pair.serial(late))


def check_ids_that_change_after_their_prefetch_get_their_own_rows(kv):
    pair = Pair(kv)
    features, _ = collate(samples(1, 1))
    with torch.no_grad():
        pair.tables.prefetch(features)
        features["item"].add_(1).remainder_(ROWS)
        assert_close(pair.model(features), pair.serial(features))


def check_ids_that_are_spoilt_before_their_step_harm_nothing(kv):
    pair = Pair(kv)
    ours, theirs = DistributedOptimizer(sgd(pair.model), pair.model, kv), sgd(pair.serial)
    for step, spoil in enumerate(
        [
            lambda ids: ids.add_(1).remainder_(ROWS),
            lambda ids: ids.fill_(ROWS),
            lambda ids: ids.resize_(100_000).zero_(),
            lambda ids: ids.set_(),
            lambda ids: None,
        ]
    ):
        batch, following = collate(samples(0, step)), collate(samples(0, step + 1))[0]
        for model, optimizer in (pair.model, ours), (pair.serial, theirs):
            optimizer.zero_grad()
            loss = checks.loss_of(model, *batch)
            if optimizer is ours:
                pair.tables.prefetch(following)
                spoil(following["item"])
            loss.backward()
            optimizer.step()
    pair.assert_alike("spoilt")


def check_a_bad_id_in_a_prefetch_is_refused_when_it_is_used(kv):
    pair = Pair(kv)
    optimizer = DistributedOptimizer(sgd(pair.model), pair.model, kv)
    features, targets = collate(samples(0, 0))
    bad = {**features, "item": features["item"] + ROWS}
    loss = checks.loss_of(pair.model, features, targets)
    pair.tables.prefetch(bad)
    loss.backward()
    optimizer.step()
    with refused(match=f"has {ROWS} rows, but id"):
        pair.tables(bad)


def check_a_feature_that_the_loss_leaves_out_is_not_trained(kv):
    pair = Pair(kv, concat=False)
    decaying = optim.SGD(pair.model.parameters(), lr=0.1, weight_decay=0.5)
    optimizer = DistributedOptimizer(decaying, pair.model, kv)
    features, _ = collate(samples(1, 1))
    pair.tables({**features, "pairs": tensor([[20, 21]]), "more": None})["pairs"].sum().backward()
    optimizer.step()
    for table in DIMS:
        changed = (pair.rows(table) != pair.first[table]).any(dim=1).nonzero().flatten().tolist()
        assert changed == ([20, 21] if table == "b" else []), table


def check_results_stay_as_they_were_and_may_be_changed_in_place(kv):
    modules = {name: pskv.torch.Embedding(None, 64, kv, new_key(), device=DEVICE) for name in "ab"}
    tables = EmbeddingCollection(modules, concat=True)
    optimizer = DistributedOptimizer(optim.SGD(tables.parameters(), lr=1.0), tables, kv)
    batches = [dict.fromkeys("ab", torch.arange(2048, device=DEVICE) + step) for step in range(5)]
    kept = [tables(each).detach()[:, 1:] for each in batches]
    for each, rows in zip(batches, kept):
        assert torch.equal(rows, torch.cat([modules[name](each[name]) for name in "ab"], 1)[:, 1:])
    tables(batches[0]).mul_(3).sum().backward()
    optimizer.step()
    assert_close(tables(batches[0])[:, 1:], kept[0] - 3)


def check_tensors_of_any_layout(kv):
    pair = Pair(kv, concat=False)
    tags, theirs = pair.tables["tags"], pair.serial.tables.each[1]
    ids = tensor([[4, 9, 9], [1, PADDING, 2], [7, 7, 0]])
    weights = torch.linspace(-1, 1, 9, device=DEVICE).view(3, 3)
    for arguments in (
        (ids.t(), None, weights.t()),
        (ids[:1].expand(4, 3),),
        (ids.flatten()[::2], tensor([0, 9, 2, 9])[::2], torch._neg_view(weights.flatten()[:5])),
        (ids[:0],),
        (ids.flatten()[:0], tensor([0, 0])),
    ):
        assert_close(tags(*arguments), theirs(*arguments))
    assert_close(tags(ids.view(torch.uint64)), theirs(ids))
    optimizer = DistributedOptimizer(optim.SGD(tags.parameters(), lr=1.0), tags, kv)
    given = torch.linspace(0, 1, 48, device=DEVICE).view(16, 3).t()
    for gradient in given, torch._neg_view(given.contiguous()), given[:1].expand(3, 16):
        for module in tags, theirs:
            module(ids).backward(gradient)
    optimizer.step()
    assert_close(pair.rows("b"), (theirs.weight - theirs.weight.grad).detach().cpu())


def item_and_history(kv, key, **options):
    shared = {"padding_idx": PADDING, "device": DEVICE, **options}
    item = pskv.torch.Embedding(ROWS, 4, kv, key, **shared)
    history = pskv.torch.EmbeddingBag(ROWS, 4, kv, key, mode="sum", **shared)
    return EmbeddingCollection({"item": item, "history": history}, concat=True)


def split(ids):
    return {"item": ids[:, 0], "history": ids[:, 1:]}


def plain_rows(weight, ids):
    item = functional.embedding(ids[:, 0], weight, PADDING)
    history = functional.embedding_bag(ids[:, 1:], weight, mode="sum", padding_idx=PADDING)
    return torch.cat([item, history], 1)


def few_ids(rank, step):
    """The last ids are never among them."""
    generator = torch.Generator().manual_seed(1000 * rank + step)
    return torch.randint(ROWS - 2, (2, 3), generator=generator).to(DEVICE)


def check_rows_are_admitted_expire_and_are_deleted(kv):
    everything = torch.arange(ROWS, device=DEVICE)
    lives = [{"min_count": 2}, {"ttl": 2}, {"missing": "zeros"}]
    lives += [{"min_count": 2, "ttl": 3}, {"ttl": 2, "missing": "zeros"}]
    for life, prefetch in itertools.product(lives, (False, True)):
        key = new_key()
        tables = item_and_history(kv, key, **life)
        optimizer = DistributedOptimizer(optim.Adagrad(tables.parameters(), lr=0.1), tables, kv)
        serial = Living(first_values(key, ROWS, 4).to(DEVICE), PADDING, **life)
        for step in range(12):
            ids = torch.cat([few_ids(rank, step) for rank in range(kv.num_workers)])
            if step == 7:
                # Each worker has prefetched the first of these that are its own.
                kv.barrier()
                if kv.rank == kv.num_workers - 1:
                    kv.delete_rows(key, [PADDING, *ids[:, 0].tolist()])
                kv.barrier()
                for id in ids[:, 0].tolist():
                    serial.delete(id)
            loss = (tables(split(few_ids(kv.rank, step))) - 1).square().mean()
            if prefetch and step < 11:
                tables.prefetch(split(few_ids(kv.rank, step + 1)))
            loss.backward()
            optimizer.step()
            serial.look_up(ids)
            (plain_rows(serial.weight, ids) - 1).square().mean().backward()
            serial.step(ids)
        assert (serial.expired > 0) == ("ttl" in life) and serial.rows()
        assert_close(tables["item"].eval()(everything), serial.weight, (life, prefetch))
        for module in tables["item"], tables["history"]:
            assert_close(module.to_torch().weight, serial.weight, life)
        assert {id for ids, _ in kv.scan_rows(key) for id in ids.tolist()} == serial.rows()


def check_sixteen_bit_rows(kv):
    """All numbers are small multiples of a quarter, which 16 bits hold exactly."""
    first = seeded(lambda: torch.randint(-4, 5, (ROWS, 4))).float().to(DEVICE)
    order = torch.randperm(ROWS, device=DEVICE)
    for stored, given in itertools.product((torch.float16, torch.bfloat16), (None, torch.float32)):
        key = new_key()
        tables = item_and_history(kv, key, weight=first[order], ids=order, dtype=stored).to(given)
        assert f"torch.{kv.describe(key).dtype}" == str(stored)
        optimizer = DistributedOptimizer(optim.SGD(tables.parameters(), lr=0.25), tables, kv)
        # Gradients that are scaled so far would overflow in float16.
        scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**20, enabled=given is not None)
        serial = first.clone().requires_grad_()
        for step in range(4):
            overflows = step == 1 and scaler.is_enabled()
            ids = few_ids(kv.rank, step)
            optimizer.zero_grad()
            with torch.autocast(DEVICE, stored):
                rows = tables(split(ids))
            assert_close(rows, plain_rows(serial, ids).to(given or stored), within=0)
            factor = torch.inf if overflows and kv.rank == 0 else kv.num_workers
            scaler.scale(rows.float().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            for rank in () if overflows else range(kv.num_workers):
                plain_rows(serial, few_ids(rank, step)).sum().backward()
            optim.SGD([serial], lr=0.25).step()
            serial.grad = None
        assert not torch.equal(serial, first)
        assert_close(tables["item"].to_torch().weight, serial.to(given or stored), within=0)

        weights = torch.full((2, 3), 0.5, dtype=stored, device=DEVICE, requires_grad=True)
        # On a GPU, PyTorch may have no kernel for the gradient of bfloat16 weights.
        bag = tables["history"].requires_grad_(False).float()
        bag(ids, per_sample_weights=weights).sum().backward()
        assert_close(weights.grad, (serial[ids].sum(2) * (ids != PADDING)).to(stored), within=0)


def check_sixteen_bit_rows_beside_wider_ones(kv):
    ids = few_ids(0, 0)[:, 0]
    for dtypes in (torch.bfloat16, torch.float32), (torch.float16, torch.float64):
        modules = {
            name: pskv.torch.Embedding(ROWS, 4, kv, new_key(), dtype=dtype, device=DEVICE)
            for name, dtype in zip("ab", dtypes)
        }
        tables = EmbeddingCollection(modules, concat=True)
        for given in None, dtypes[1]:
            rows = tables.to(given)(dict.fromkeys("ab", ids))
            expected = torch.cat([each.to_torch()(ids) for each in modules.values()], 1)
            assert_close(rows, expected, within=0)


class Jagged:
    """What a collection uses of TorchRec's KeyedJaggedTensor."""

    def __init__(self, bags, weights=None):
        lists = [bag for own in bags.values() for bag in own]
        self.keys = lambda: list(bags)
        self.values = lambda: tensor([each for bag in lists for each in bag])
        self.offsets = lambda: tensor([0, *itertools.accumulate(map(len, lists))])
        self.stride_per_key = lambda: [len(own) for own in bags.values()]
        self.weights_or_none = lambda: weights
        self.inverse_indices_or_none = lambda: None


def check_a_keyed_jagged_tensor(kv):
    pair, batch = Pair(kv), samples(1, 1)
    bags = {"other": [[1, 2]] * len(batch)}
    for name, (_, kind, _) in reversed(FEATURES.items()):
        bags[name] = [[each[name]] if kind == "Embedding" else each[name] for each in batch]
    weights = []
    for name, own in bags.items():
        for sample, bag in zip(batch, own):
            weights += sample["weights"] if name == "tags" else [1.0] * len(bag)
    features, _ = collate(batch)
    assert torch.equal(pair.tables(Jagged(bags, tensor(weights))), pair.tables(features))
    with refused(match='only an EmbeddingBag with mode="sum" takes'):
        pair.tables(Jagged(bags, 2 * tensor(weights)))
    with refused(match='feature "item" must have one id for each sample'):
        pair.tables(Jagged({**bags, "item": [[1, 2], [], *bags["item"][2:]]}))
    for method, why in (
        ("values", "do not add up"),
        ("offsets", "keys have"),
        ("weights_or_none", "weights"),
    ):
        jagged = Jagged(bags, tensor(weights))
        setattr(jagged, method, getattr(jagged, method)()[:-1].clone)
        with refused(match=f"KeyedJaggedTensor has .*{why}"):
            pair.tables(jagged)


def check_mistakes(kv):
    pair = Pair(kv)
    features, _ = collate(samples(1, 1))
    ids, offsets = features["history"]
    wrong = [
        ("item", features["item"].double(), 'feature "item".*ids must be an int64'),
        ("item", features["item"] + ROWS, f"has {ROWS} rows, but id"),
        ("item", features["item"] - ROWS, "is negative"),
        ("item", features["item"][1:], f'has {len(offsets)} samples, but "item" has'),
        ("item", features["pairs"], "must give one row for each sample"),
        ("item", (ids, offsets), "an Embedding takes only ids"),
        ("item", [1, 2, 3], "tensor, not list"),
        ("history", ids, "two dimensions, or of one with offsets"),
        ("history", (ids, offsets.tolist()), "offsets must be an int64"),
        ("history", (ids, offsets, ids.double()), 'needs mode="sum"'),
    ]
    # On a device, PyTorch is the one to read the offsets.
    wrong += (WHERE == "cpu") * [
        ("history", (ids, offsets + 1), 'feature 2 .* table "key.*offsets must start at 0'),
        ("history", (ids, offsets * 100), "offsets must not fall, nor pass"),
        ("best", (ids, tensor([*offsets, 100])), "the last offset is 100"),
    ]
    for name, value, why in wrong:
        with refused(match=why):
            pair.tables({**features, name: value})
    with refused(match='feature "tags" is not in the input, which has: .item.'):
        pair.tables({"item": ids})
    with refused(match="takes a dict of features or a KeyedJaggedTensor, not Tensor"):
        pair.tables(ids)
    with pair.tables["item"].register_forward_hook(print), refused(match="has a hook"):
        pair.tables(features)
    with refused(match="needs a pskv.torch.Embedding or EmbeddingBag"):
        EmbeddingCollection({"item": nn.Embedding(3, 3)})
    with refused(match="takes a dict of features and their modules"):
        EmbeddingCollection({})
    with torch.no_grad():
        assert_close(pair.model(features), pair.serial(features))


if __name__ == "__main__":
    elsewhere = mock.patch("pskv.torch._table_module.pools_here", return_value=False)
    with elsewhere if WHERE == "as-cuda" else contextlib.nullcontext():
        checks.run(globals())

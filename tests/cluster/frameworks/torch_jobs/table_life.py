"""Modules whose rows are given, set, deleted, copied and saved. collection.py trains such rows."""

import copy
import functools
import itertools
from unittest import mock

import checks
import numpy as np
import torch
from checks import assert_close, new_key, seeded
from living import Living, first_values
from table_meaning import ALL, exported, refused
from tables import DIM, ROWS, batch, sgd
from torch import nn, optim

import pskv
from pskv.torch import DistributedOptimizer, Embedding, EmbeddingBag, EmbeddingCollection

PADDING = 5
ZEROS = functools.partial(torch.zeros, DIM)


def scanned(kv, key):
    return {id for ids, _ in kv.scan_rows(key) for id in ids.tolist()}


def step_on(module, optimizer, ids):
    module(ids).sum().backward()
    optimizer.step()


def check_a_module_starts_from_ids_and_rows(kv):
    ids, rows = torch.tensor([2**62, -7, 11]), seeded(lambda: torch.randn(3, DIM))
    for given in ids, ids.numpy(), ids.tolist():
        table = Embedding(None, DIM, kv, new_key(), ids=given, weight=rows + kv.rank)
        assert scanned(kv, table.key) == set(ids.tolist())
        assert_close(table(ids), rows)
    assert_close(Embedding(None, DIM, kv, table.key, ids=ids, weight=rows + kv.rank)(ids), rows)

    bag = EmbeddingBag.from_pretrained(rows, kv, new_key(), ids=ids, mode="sum", min_count=9)
    assert bag.num_embeddings is None
    assert_close(bag(torch.tensor([[-7, 11, 12]])), rows[1:].sum(0, keepdim=True))
    few = torch.tensor([9, 0, 4], dtype=torch.int32)
    table = Embedding.from_pretrained(rows, kv, new_key(), ids=few, num_embeddings=10)
    assert_close(table.to_torch()(few), rows)
    assert Embedding.from_pretrained(rows.bfloat16(), kv, new_key())(few[1]).dtype == torch.bfloat16


def check_bad_arguments_are_refused_and_leave_no_table(kv):
    rows, key = torch.ones(3, DIM), new_key()
    for options, why in [
        ({"ids": [1, 2, 3]}, "ids are given without their rows"),
        ({"ids": [1, 2], "weight": rows}, r"ids must have shape \(3,\)"),
        ({"ids": torch.ones(3), "weight": rows}, "ids must be integers"),
        ({"ids": [1, 2, 1], "weight": rows}, "id 1"),
        ({"ids": [1, 2, ROWS], "weight": rows}, f"{ROWS} rows"),
        ({"weight": rows.numpy()}, "weight must be a tensor"),
        ({"weight": rows[:, 1:]}, rf"weight must have shape \(rows, {DIM}\)"),
        ({"min_count": 0}, "min_count"),
        ({"ttl": 0}, "ttl"),
        ({"missing": "zero"}, 'did you mean "zeros"'),
        ({"dtype": torch.int32}, "cannot have dtype int32"),
        ({"dtype": "bfloat16"}, "dtype must be a torch.dtype"),
        ({"ttl": 2, "weight": rows, "padding_idx": 1}, "padding row 1 would expire"),
    ]:
        with refused(why, (pskv.ArgumentError, pskv.MismatchError)):
            Embedding(ROWS, DIM, kv, key, **options)
    table = Embedding(ROWS, DIM, kv, key, min_count=2, ttl=5)
    for name, value in {"min_count": 3, "ttl": None, "missing": "zeros"}.items():
        with refused(f"share one table, but this one has {name}=", pskv.MismatchError):
            EmbeddingBag(ROWS, DIM, kv, table.key, **{"min_count": 2, "ttl": 5, name: value})
    with refused("bfloat16", pskv.MismatchError):
        EmbeddingBag(ROWS, DIM, kv, table.key, min_count=2, ttl=5, dtype=torch.bfloat16)


def check_to_torch_gives_what_evaluation_does(kv):
    lives = [{}, {"missing": "zeros"}, {"min_count": 2}, {"ttl": 1}, {"dtype": torch.float32}]
    kinds = [(Embedding, nn.Embedding, {}), (EmbeddingBag, nn.EmbeddingBag, {"mode": "max"})]
    for life, (ours, theirs, options), padding in itertools.product(lives, kinds, (None, PADDING)):
        table = ours(ROWS, DIM, kv, new_key(), padding_idx=padding, **life, **options)
        optimizer = DistributedOptimizer(sgd(table), table, kv)
        for ids in ALL[:10], ALL[4:16]:
            step_on(table, optimizer, ids.view(-1, 2))
        kv.pull_rows(table.key, [PADDING])
        before = kv.table_stats(table.key)
        with mock.patch("pskv.torch._table_module._COPIED_ELEMENTS", 7 * (DIM + 16)):
            plain = table.to_torch()
        assert kv.table_stats(table.key) == before and before.rows < ROWS
        assert type(plain) is theirs and plain.padding_idx == padding
        assert plain.training and plain.weight.requires_grad
        for ids in ALL.view(-1, 1), ALL.view(-1, 3):
            assert_close(plain(ids), table.eval()(ids), life, within=0)

    bag = EmbeddingBag(ROWS, DIM, kv, new_key(), mode="sum", include_last_offset=True)
    plain, offsets = bag.eval().requires_grad_(False).to_torch(), torch.tensor([0, 4, ROWS])
    assert not (plain.training or plain.weight.requires_grad)
    assert_close(
        torch.jit.trace(copy.deepcopy(plain), (ALL, offsets))(ALL, offsets), bag(ALL, offsets)
    )
    with refused("to_torch.. needs a module that has num_embeddings.*kv.scan_rows"):
        Embedding(None, DIM, kv, new_key()).to_torch()


def check_no_prefetch_outlasts_a_set_or_a_deletion(kv):
    ids, ones = torch.tensor([kv.rank, 10 + kv.rank]), torch.ones(DIM)
    for stale, carried, in_collection, deletes in itertools.product((False, True), repeat=4):
        table = Embedding(ROWS, DIM, kv, new_key(), weight=torch.full((ROWS, DIM), 3.0), std=0.0)
        optimizer = DistributedOptimizer(sgd(table), table, kv)
        user = EmbeddingCollection({"a": table}, concat=True) if in_collection else table
        given = {"a": ids} if in_collection else ids
        loss = table(ALL[-1:]).sum()
        if carried:
            user.prefetch(given, stale=stale)
        loss.backward()
        optimizer.step()
        if not carried:
            user.prefetch(given, stale=stale)
        if deletes:
            kv.delete_rows(table.key, ids[:1])
        else:
            kv.set_rows(table.key, ids[:1], ones[None])
        assert_close(user(given), torch.stack([ones * (not deletes), 3 * ones]))


def check_a_prefetch_does_not_bring_a_deleted_id_back(kv):
    table = Embedding(None, DIM, kv, new_key())
    optimizer, own = DistributedOptimizer(sgd(table), table, kv), torch.tensor([100 + kv.rank])
    table.prefetch(own)
    kv.delete_rows(table.key, own)
    step_on(table, optimizer, ALL)
    assert scanned(kv, table.key) == set(range(ROWS))


def check_another_workers_edit_is_seen_after_a_collective(kv):
    table = Embedding(ROWS, DIM, kv, new_key()).requires_grad_(False)
    save = functools.partial(kv.save, "edited", keys_only=True)
    for value, meet in enumerate([kv.barrier, lambda: kv.allgather(b""), save]):
        table.prefetch(ALL)
        # Not a collective: rank 0 only learns that the others' rows have arrived.
        kv.table_stats(table.key)
        kv.init(turn := new_key(), 0.0)
        kv.pushpull(turn, 0.0)
        if kv.rank == 0:
            kv.set_rows(table.key, ALL, np.full((ROWS, DIM), float(value)))
        meet()
        assert table(ALL).eq(value).all()
    table.prefetch(ALL)
    with mock.patch.object(kv, "_exchange_rows", side_effect=AssertionError):
        table(ALL)


def check_a_prefetch_of_zeros_is_not_trained_on(kv):
    table = Embedding(ROWS, DIM, kv, new_key(), missing="zeros")
    with torch.no_grad():
        table.prefetch(ALL)
    assert_close(table(ALL), first_values(table.key, ROWS, DIM))


def check_a_state_does_not_pretend_to_undo_an_edit(kv):
    table = Embedding(ROWS, DIM, kv, new_key())
    kv.save("unedited", keys_only=True)
    for edit in kv.delete_rows, functools.partial(kv.set_rows, values=np.ones((1, DIM))):
        state = table.state_dict()
        edit(table.key, [1])
        with refused("cannot undo set_rows or delete_rows"):
            table.load_state_dict(state)
        table.load_state_dict(table.state_dict())
    kv.delete_rows(table.key, [1])
    kv.restore("unedited", keys_only=True)
    table.load_state_dict(state)

    optimizer, rows = DistributedOptimizer(sgd(table), table, kv), table.to_torch().weight
    optimizer.save("unedited")
    kv.set_rows(table.key, [1], np.ones((1, DIM)))
    optimizer.join()
    assert table.to_torch().weight[1].eq(1).all()
    optimizer.restore("unedited")
    table.load_state_dict(state)
    assert_close(table.to_torch().weight, rows)


def check_a_padding_row_of_zeros_stays_so(kv):
    weight = torch.ones(ROWS, DIM).index_fill(0, torch.tensor(PADDING), 0)
    for options in (
        {},
        {"ttl": 1},
        {"min_count": 2},
        {"ttl": 1, "weight": weight},
        {"ttl": 1, "weight": weight[:2], "ids": [8, 9]},
    ):
        table = Embedding(ROWS, DIM, kv, new_key(), padding_idx=PADDING, **options)
        optimizer = DistributedOptimizer(sgd(table), table, kv)
        for deletes in False, True:
            if deletes:
                kv.delete_rows(table.key, [PADDING])
            for _ in range(3):
                step_on(table, optimizer, ALL)
            kv.pull_rows(table.key, ALL)  # which makes a random row, where it may
            rows = exported(optimizer, table.key)
            assert rows[0].all() and not rows.get(PADDING, ZEROS()).any(), options
            assert not table(ALL)[PADDING].any() and not table.to_torch().weight[PADDING].any()


def check_a_padding_row_that_is_read_from_the_table_stays_there(kv):
    ones = torch.ones(ROWS, DIM)
    for options, expected in [
        ({"weight": ones, "min_count": 2}, ones[0]),
        ({"weight": ones[:2], "ids": [8, PADDING]}, ones[0]),
        ({"weight": ones[:2], "ids": [8, 9]}, ZEROS()),
        ({"weight": ones[:2]}, ZEROS()),
    ]:
        table = Embedding(ROWS, DIM, kv, new_key(), padding_idx=PADDING, **options)
        optimizer = DistributedOptimizer(sgd(table), table, kv)
        step_on(table, optimizer, ALL)
        with refused(f"id {PADDING} is the padding_idx of an Embedding.*set_rows"):
            kv.delete_rows(table.key, ALL)
        assert_close(table(ALL)[PADDING], expected)
        assert_close(exported(optimizer, table.key)[PADDING], expected)

    table = Embedding(ROWS, DIM, kv, new_key(), padding_idx=PADDING, ttl=3)
    with refused("would expire: give all its modules that padding_idx"):
        EmbeddingBag(ROWS, DIM, kv, table.key, ttl=3)
    with refused("would expire"):
        table.padding_idx = 0
    assert table.padding_idx == PADDING and not table(ALL)[PADDING].any()


def check_a_resumed_run_goes_on_with_the_same_ttl_or_another(kv):
    def train(table, optimizer, steps):
        for step in steps:
            (table(batch(0, step)[0]) - 1).square().mean().backward()
            optimizer.step()

    def made(kv, **options):
        table = Embedding(ROWS, DIM, kv, "resumed", padding_idx=PADDING, min_count=2, **options)
        adagrad = optim.Adagrad(table.parameters(), lr=0.1)
        return table, DistributedOptimizer(adagrad, table, kv, name="resumed")

    def alone():
        return pskv.create("local", settings={"DMLC_NUM_WORKER": 1})

    ends = {}
    for dtype, ttl in [(torch.bfloat16, 2), *((torch.float64, ttl) for ttl in (2, 4, None))]:
        folder = f"resumed-{kv.rank}-{len(ends)}"
        with alone() as first, alone() as second:
            whole, resumed = made(first, dtype=dtype, ttl=2), made(second, dtype=dtype, ttl=ttl)
            train(*whole, range(6))
            whole[1].save(folder)
            resumed[1].restore(folder)
            for each in whole, resumed:
                train(*each, range(6, 12))
            ends[dtype, ttl] = resumed[0].to_torch().weight
            assert torch.equal(ends[dtype, ttl], whole[0].to_torch().weight) == (ttl == 2)
    for ttl in 2, 4, None:
        serial = Living(first_values("resumed", ROWS, DIM), PADDING, min_count=2)
        for step in range(12):
            ids, serial.ttl = batch(0, step)[0], 2 if step < 6 else ttl
            (nn.functional.embedding(ids, serial.weight, PADDING) - 1).square().mean().backward()
            serial.step(ids)
        assert_close(ends[torch.float64, ttl], serial.weight, ttl)


if __name__ == "__main__":
    checks.run(globals())

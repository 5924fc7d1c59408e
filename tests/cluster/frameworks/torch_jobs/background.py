"""save_async() of the wrappers. All checks share a store."""

import copy
import functools
import os
import time
from pathlib import Path

import checks
import pytest
import torch
from checks import assert_close, wrapped
from torch import nn

import pskv.torch

UNWRITABLE = f"{__file__}/below a file"


class WithTable(nn.Module):
    def __init__(self, kv):
        super().__init__()
        self.table = pskv.torch.EmbeddingBag(None, 6, kv, checks.new_key())
        self.layers = nn.Sequential(nn.BatchNorm1d(6), checks.mlp())

    def forward(self, inputs):
        return self.layers(inputs + self.table((inputs * 9).long()))


def each_kind(kv):
    for options in {}, {"on_servers": True}:
        yield wrapped(kv, functools.partial(WithTable, kv), **options)
    model = checks.seeded(checks.mlp)
    yield model, pskv.torch.LocalSGD(checks.sgd(model), model, kv, local_steps=3)


def check_it_resumes_as_a_blocking_save_of_that_instant(kv):
    for model, optimizer in each_kind(kv):

        def train_on(model=model, optimizer=optimizer):
            checks.train(kv, model, optimizer, range(4, 9))
            optimizer.join()
            return copy.deepcopy(model.state_dict())

        checks.train(kv, model, optimizer, range(4))
        optimizer.save("blocking", position=kv.rank, keep=1)
        ticket = optimizer.save_async("background", position=kv.rank, keep=1)
        expected = train_on()
        assert ticket.wait() is None and ticket.done()
        for directory in "background", "blocking":
            assert optimizer.restore(directory) == kv.rank
            assert_close(train_on(), expected, directory, within=0)


def check_tensors_may_change_as_soon_as_it_returns(kv):
    (_, optimizer), large = wrapped(kv), nn.Linear(1000, 1000)
    for number in range(3):
        nn.init.constant_(large.weight, number)
        optimizer.save_async("changing", large, keep=1)
        nn.init.constant_(large.weight, -1)
    optimizer.restore("changing", large)
    assert large.weight.eq(2).all()


def check_a_full_save_shares_no_file(kv):
    def shares_files():
        newest = max(Path("full").glob("checkpoint-*"))
        return any(each.stat().st_nlink > 1 for each in newest.iterdir())

    kv.init_table("large", values=torch.ones(20000, 16))
    model, optimizer = wrapped(kv)
    optimizer.save("full")
    # Rank 0, whose options count, waits in join().
    for save in optimizer.save, lambda *given, **more: optimizer.save_async(*given, **more).wait():
        for full in False, True:
            if kv.rank:
                checks.train(kv, model, optimizer, range(1))
                save("full", full=full)
                assert shares_files() != full
            optimizer.join()


def check_a_worker_that_sits_out_gets_a_ticket_that_is_done(kv):
    model, optimizer = wrapped(kv)
    if kv.rank:
        checks.train(kv, model, optimizer, range(2))
        optimizer.save_async("joined")
        checks.train(kv, model, optimizer, range(2))
    optimizer.join()
    optimizer.restore("joined")
    assert (optimizer.steps, optimizer.sitting_out) == (2, kv.rank == 0)
    if optimizer.sitting_out:
        ticket = optimizer.save_async("never")
        assert ticket.done() and ticket.wait(timeout=0) is None and not os.path.exists("never")
        with pytest.warns(UserWarning, match=r"1000 steps did nothing.*`sitting_out`.*join\(\)"):
            for _ in range(1000):
                optimizer.step()
    optimizer.join()


def check_a_failure_comes_once_and_the_workers_stay_together(kv):
    model, optimizer = wrapped(kv)
    optimizer.save("good")
    meetings = [optimizer.join, functools.partial(pskv.torch.all_sum, kv, 1)]
    calls = [
        *meetings,
        functools.partial(optimizer.save, "good"),
        functools.partial(optimizer.save_async, "good"),
        functools.partial(optimizer.restore, "good"),
    ]
    for call in calls:
        for waiting_rank, pause_s in (None, 0), (None, 0.02), (0, 0), (1, 0):
            ticket = optimizer.save_async(UNWRITABLE)
            time.sleep(pause_s)
            with pytest.raises(pskv.SystemCallError, match="below a file"):
                ticket.wait() if kv.rank == waiting_rank else call()
                # These calls do not wait for the save, so its failure may come from a later one.
                for _ in range(10000 if waiting_rank is None and call in meetings else 0):
                    call()
            if kv.rank == waiting_rank:
                call()
            checks.train(kv, model, optimizer, range(1))
            optimizer.join()
    optimizer.save_async(UNWRITABLE)
    with pytest.raises(pskv.SystemCallError):
        for _ in range(10000):
            kv.barrier()
    optimizer.save("good")
    checks.assert_same_everywhere(kv, model.state_dict())


def check_a_failure_leaves_a_waiting_worker_waiting(kv):
    model, optimizer = wrapped(kv)
    for saver in range(2):
        if kv.rank == saver:
            checks.train(kv, model, optimizer, range(1))
            with pytest.raises(pskv.SystemCallError):
                optimizer.save_async(UNWRITABLE).wait()
            checks.train(kv, model, optimizer, range(1))
        optimizer.join()
    assert optimizer.steps == 4


if __name__ == "__main__":
    checks.run(globals())

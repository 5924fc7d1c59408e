"""Predictors give the trainer's predictions: inference.py FOLDER SERVING_SETTINGS_AS_JSON.

Rank 0 also attaches: to the checkpoints in FOLDER, to the job that serves them, and to its own job.
"""

import functools
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import checks
import pytest
import torch
from checks import assert_close
from torch import nn

import pskv.torch
from pskv.torch import Embedding, EmbeddingBag, EmbeddingCollection, Predictor

FOLDER, SERVING = sys.argv[1], json.loads(sys.argv[2])
mismatch = functools.partial(pytest.raises, pskv.MismatchError)
# Padding, ids that were trained on, and ids that were not.
IDS = torch.cat([torch.arange(120), torch.zeros(6, dtype=torch.int64)]).view(-1, 3)


class Dense(nn.Module):
    def __init__(self, kv=None, prefix=None):
        super().__init__()
        self.first, self.tied, self.frozen = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.norm, self.dropout = nn.BatchNorm1d(3), nn.Dropout()
        self.register_buffer("mask", torch.rand(3) > 0.3)
        self.register_buffer("phase", torch.randn(3, dtype=torch.complex64))
        self.register_buffer("scale", torch.rand(3, dtype=torch.bfloat16))

    def forward(self, ids):
        hidden = self.dropout(self.norm(self.first(ids.double().sin())))
        return self.frozen(self.tied(hidden) * self.scale + self.phase.imag + self.mask)


class Tables(nn.Module):
    def __init__(self, kv, prefix):
        super().__init__()
        given = torch.arange(400.0).cos().view(200, 2)
        modules = {
            "padded": EmbeddingBag(None, 2, kv, f"{prefix}.a", padding_idx=0, seed=5, std=0.3),
            "rare": EmbeddingBag(None, 2, kv, f"{prefix}.b", min_count=3, ttl=4),
            "zeros": EmbeddingBag(200, 2, kv, f"{prefix}.c", missing="zeros", mode="max"),
            "narrow": EmbeddingBag(None, 2, kv, f"{prefix}.d", dtype=torch.bfloat16).double(),
        }
        self.bags = EmbeddingCollection(modules, concat=True)
        self.padded = Embedding(None, 2, kv, f"{prefix}.e", padding_idx=0, ttl=2)
        self.given = Embedding(200, 2, kv, f"{prefix}.f", padding_idx=0, weight=given)
        self.last = nn.Linear(8 + 6 + 6, 1)

    def forward(self, ids):
        rows = [each(ids).flatten(1) for each in (self.padded, self.given)]
        return self.last(torch.cat([self.bags(dict.fromkeys(self.bags, ids)), *rows], 1))


class Both(nn.Module):
    def __init__(self, kv, prefix):
        super().__init__()
        self.dense, self.tables = Dense(), Tables(kv, prefix)

    def forward(self, ids):
        return self.dense(ids) + self.tables(ids)


on_servers = functools.partial(pskv.torch.DistributedOptimizer, on_servers=True)
KINDS = {
    "model": (Both, pskv.torch.DistributedOptimizer),
    "served": (Both, on_servers),
    "live": (Tables, on_servers),
    "local": (Dense, functools.partial(pskv.torch.LocalSGD, local_steps=4)),
}
models, optimizers = {}, {}


@torch.enable_grad()
def train(kv, steps):
    for name, (make, wrap) in KINDS.items():
        if name not in models:
            model = models[name] = make(kv, name)
            sgd = torch.optim.SGD(model.parameters(), lr=0.02)
            optimizers[name] = wrap(sgd, model, kv, name=name)
        for _ in range(steps):
            ids = torch.randint(60, (8, 3))
            checks.plain_step(models[name].train(), optimizers[name], ids, ids[:, :1] / 60)


def save():
    first, *others = optimizers.values()
    return first.save_async(FOLDER, *others)


@torch.no_grad()
def expected():
    return {name: model.eval()(IDS) for name, model in models.items()}


def predictors_on(observer, names=KINDS):
    return {name: Predictor(KINDS[name][0](observer, name), observer, name=name) for name in names}


def predictions(predictors):
    return {name: predict(IDS) for name, predict in predictors.items()}


def wait_until_served(kv, observer):
    observer.wait_version("model.a", kv.version("model.a") - 1, timeout=90)


def check_a_checkpoint_an_export_and_a_serving_job_give_the_trainers_predictions(kv):
    with pskv.attach(settings=SERVING) as observer:
        following = None
        # LocalSGD is within a round, at the end of one, and within the next.
        for steps in 3, 1, 2:
            train(kv, steps)
            ticket, wanted = save(), expected()
            ticket.wait()
            if kv.rank == 0:
                export = f"{steps}.safetensors"
                subprocess.run(["pskv-worker", "checkpoint", "export", FOLDER, export], check=True)
                for path in FOLDER, export:
                    with pskv.attach(checkpoint=path) as saved:
                        assert_close(predictions(predictors_on(saved)), wanted, path, within=0)
                wait_until_served(kv, observer)
                following = following or predictors_on(observer)
                assert_close(predictions(following), wanted, within=0)
            kv.barrier()
    for optimizer in optimizers.values():
        optimizer.join()


def check_no_call_mixes_checkpoints_in_any_thread(kv):
    def read(predict):
        seen = []
        while not is_over.is_set():
            seen.append(predict(IDS))
            time.sleep(0.002)
        return [*seen, predict(IDS)]

    is_over, wanted = threading.Event(), []
    with pskv.attach(settings=SERVING) as observer, ThreadPoolExecutor() as pool:
        try:
            for number in range(6):
                train(kv, 1)
                save().wait()
                wanted.append(expected()["model"])
                wait_until_served(kv, observer)
                if number == 0:
                    predict = predictors_on(observer, ["model"])["model"]
                    readers = [pool.submit(read, predict) for _ in range(3)]
                kv.barrier()
        finally:
            is_over.set()
        for seen in (each.result() for each in readers):
            assert all(any(map(each.equal, wanted)) for each in seen)
            assert seen[-1].equal(wanted[-1])
    for optimizer in optimizers.values():
        optimizer.join()


def check_a_snapshot_outlasts_later_checkpoints(kv):
    with pskv.attach(settings=SERVING) as observer, pskv.attach(settings=SERVING) as other:
        train(kv, 1)
        save().wait()
        wait_until_served(kv, observer)
        predict, before = predictors_on(observer, ["model"])["model"], expected()["model"]
        with predict.snapshot() as model:
            model.tables.padded.prefetch(IDS)
            model.tables.padded.prefetch(IDS)
            train(kv, 1)
            save().wait()
            wait_until_served(kv, other)
            assert predict(IDS).equal(before)
        wait_until_served(kv, observer)
        assert predict(IDS).equal(expected()["model"]) and not predict(IDS).requires_grad
    for optimizer in optimizers.values():
        optimizer.join()


def check_an_observer_of_the_training_job(kv):
    train(kv, 0)
    kv.barrier()
    with pskv.attach() as observer:
        live = predictors_on(observer, ["live"])["live"]
        for _ in range(2):
            train(kv, 2)
            rows = kv.table_stats("live.a").rows
            assert live(IDS).equal(expected()["live"]) and kv.table_stats("live.a").rows == rows
            kv.barrier()
        with mismatch(match=r"model/dense\.mask.*on_servers=True.*--serve"):
            predictors_on(observer, ["model"])
        with mismatch(match="partial=True"):
            predictors_on(observer, ["served"])
        model = Both(observer, "served")
        model.dense.load_state_dict(models["served"].dense.state_dict())
        nn.init.zeros_(model.dense.first.bias)
        predict = Predictor(model, observer, name="served", partial=True)
        assert predict(IDS).equal(expected()["served"])
    for optimizer in optimizers.values():
        optimizer.join()


def check_other_forms_of_the_model_and_mistakes(kv):
    train(kv, 4)
    save().wait()
    with pskv.attach(checkpoint=FOLDER) as saved:
        model = Tables(saved, "live")
        model.last = torch.compile(nn.LazyLinear(1), backend="eager")
        Predictor(model, saved, name="live")
        assert model.last.weight.equal(models["live"].last.weight)
        assert model.given.to_torch().weight.equal(models["live"].given.to_torch().weight)
        alone = Embedding(None, 2, saved, "live.e", padding_idx=0, ttl=2)
        assert Predictor(alone, saved)(IDS).equal(models["live"].eval().padded(IDS))

        with pskv.attach(checkpoint=FOLDER) as again:
            given = Embedding(200, 2, again, "live.f", padding_idx=0, weight=torch.empty(0, 2))
            assert given(IDS).equal(models["live"].given(IDS)) and given(IDS[-1]).all()

        for partial in False, True:
            with mismatch(match=r'"other/mask": give the name='):
                Predictor(Dense(), saved, name="other", partial=partial)
        model.last = nn.Linear(20, 1, bias=False)
        with mismatch(match=r'the model lacks 1 of .*"live/last\.bias"'):
            Predictor(model, saved, name="live")
        Predictor(model, saved, name="live", partial=True)
        model.last = nn.Linear(3, 1)
        with mismatch(match=r'"last.weight" has shape \(1, 3\).*has \(1, 20\)'):
            Predictor(model, saved, name="live")
        with mismatch(match="embedding_dim=2, but this module has embedding_dim=3"):
            Embedding(None, 3, saved, "model.a")
        with mismatch(match="not a table"):
            Embedding(None, 3, saved, "live/last.bias")
        with pytest.raises(pskv.NoKeyError, match="absent"):
            Embedding(None, 3, saved, "absent")
        with pytest.raises(pskv.ArgumentError, match="another store"):
            Predictor(models["live"], saved, name="live")
    with pytest.raises(pskv.ArgumentError, match=r"pskv\.attach"):
        Predictor(models["live"], kv, name="live")
    for optimizer in optimizers.values():
        optimizer.join()


if __name__ == "__main__":
    checks.run(globals())

"""What test_mxnet.py runs in MXNet's environment. One job makes all checks, as MXNet loads slowly.

The reference is always MXNet with no kvstore, on the combined batch.
"""

import contextlib
import json
import sys
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd

import pskv
import pskv.mxnet

STEPS, BATCH = 8, 6
RNG = np.random.default_rng(0)
INPUTS = RNG.standard_normal((STEPS, 3 * BATCH, 5))
LABELS = RNG.integers(3, size=(STEPS, 3 * BATCH))
NO_JOB = dict.fromkeys(
    f"DMLC_{name}"
    for name in ("ROLE", "NUM_WORKER", "NUM_SERVER", "PS_ROOT_URI", "PS_ROOT_PORT", "WORKER_ID")
)


@contextlib.contextmanager
def refused(kind, words):
    message = "no error"
    try:
        yield
    except kind as error:
        message = str(error)
    assert words in message, message


def gluon_weights(rank, optimizer, options, devices=1, reload=False, **trainer_options):
    """Trains on the rank's share of each batch, or with None on all of it."""
    mx.random.seed(rank or 0)
    contexts = [mx.cpu(i) for i in range(devices)]
    net = gluon.nn.Sequential()
    net.add(gluon.nn.Dense(7, activation="tanh"), gluon.nn.Dense(3))
    net.initialize(mx.init.Xavier(), ctx=contexts)
    net[0].bias.lr_mult, net[1].weight.wd_mult = 0.5, 0
    trainer = gluon.Trainer(net.collect_params(), optimizer, options(), **trainer_options)
    mine = slice(None) if rank is None else slice(rank * BATCH, (rank + 1) * BATCH)
    net(nd.zeros((1, 5)))
    # Gluon would broadcast only in the first step, after a gradient at each rank's own weights.
    trainer.optimizer.rescale_grad = 1 / (3 * BATCH)
    trainer._init_kvstore()
    trainer._init_params()
    for step in range(STEPS):
        xs = gluon.utils.split_and_load(INPUTS[step, mine].astype("f4"), contexts)
        ys = gluon.utils.split_and_load(LABELS[step, mine].astype("f4"), contexts)
        with autograd.record():
            losses = [gluon.loss.SoftmaxCrossEntropyLoss()(net(x), y) for x, y in zip(xs, ys)]
        autograd.backward(losses)
        trainer.step(3 * BATCH)
        if reload and step == 3:
            trainer.save_states(f"states-{rank}")
            trainer._kvstore._updater.states.clear()
            trainer.load_states(f"states-{rank}")
    parameters = net.collect_params().values()
    return np.concatenate([each.list_data()[-1].asnumpy().ravel() for each in parameters])


def scheduled():
    schedule = mx.lr_scheduler.FactorScheduler(2, 0.5, base_lr=0.2)
    return {"lr_scheduler": schedule, "wd": 0.01, "clip_gradient": 0.1}


def with_momentum():
    return {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01}


def check_sync_training(rank):
    for optimizer, options, extra in [
        ("sgd", lambda: {**scheduled(), "momentum": 0.9}, {}),
        ("sgd", with_momentum, {"update_on_kvstore": False}),
        ("sgd", with_momentum, {"devices": 2}),
        ("adadelta", dict, {"reload": True}),
    ]:
        expected = gluon_weights(None, optimizer, options, kvstore=None)
        weights = gluon_weights(rank, optimizer, options, kvstore="dist_sync", **extra)
        np.testing.assert_allclose(weights, expected, atol=1e-6, err_msg=f"{optimizer} {extra}")


def check_optimizers_on_servers():
    """With one worker, async training is serial training."""
    with pskv.create("local", settings=NO_JOB) as store:
        for optimizer, options in [
            ("sgd", scheduled),
            ("sgd", with_momentum),
            # MXNet's NAG takes the momentum's weight decay from the weight after the step.
            ("nag", lambda: {**with_momentum(), "wd": 0}),
            ("adam", lambda: {"learning_rate": 0.01, "wd": 0.01, "epsilon": 1e-12}),
            ("ftrl", lambda: {"lamda1": 0.001, "wd": 0.01}),
        ]:
            kv = pskv.mxnet.KVStore("dist_async", store)
            weights = gluon_weights(None, optimizer, options, kvstore=kv)
            expected = gluon_weights(None, optimizer, options, kvstore=None)
            np.testing.assert_allclose(weights, expected, atol=1e-5, err_msg=optimizer)


def check_the_stores_checkpoints():
    with pskv.create("local", settings=NO_JOB) as store:
        store.init_table("rows", values=np.ones((1, 2), "f4"))
        gluon_weights(None, "sgd", dict, kvstore=pskv.mxnet.KVStore("dist_sync", store))
        with refused(pskv.ArgumentError, "save_parameters"):
            store.save("ckpt")
        assert not Path("ckpt").exists()
        store.save("ckpt", keys_only=True)
    with pskv.create("local", settings=NO_JOB) as store:
        kv = pskv.mxnet.KVStore("dist_sync", store)
        with refused(pskv.ArgumentError, "load_parameters"):
            store.restore("ckpt")
        store.restore("ckpt", keys_only=True)
        assert store.pull_rows("rows", [0]).tolist() == [[1, 1]]
        # Gluon makes its keys only now, and must not get the saved job's last gradients.
        weights = gluon_weights(None, "sgd", dict, kvstore=kv)
        expected = gluon_weights(None, "sgd", dict, kvstore=None)
        np.testing.assert_allclose(weights, expected, atol=1e-6)


def module_weights(rank, kvstore):
    mx.random.seed(rank or 0)
    mine = slice(None) if rank is None else slice(rank * BATCH, (rank + 1) * BATCH)
    inputs, labels = INPUTS[:, mine], LABELS[:, mine]
    batches = mx.io.NDArrayIter(inputs.reshape(-1, 5), labels.ravel(), labels.shape[1])
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3, name="fc")
    module = mx.mod.Module(mx.sym.SoftmaxOutput(scores, name="softmax"))
    module.fit(batches, kvstore=kvstore, optimizer_params=with_momentum(), num_epoch=1)
    return module.get_params()[0]["fc_weight"].asnumpy()


def check_calls(kv):
    def pulled(store, key, dtype="float32"):
        out = nd.zeros((2, 3), dtype=dtype)
        store.pull(key, out=out)
        return set(out.asnumpy().ravel())

    ones = nd.ones((2, 3))
    kv.init([3, "half"], [ones * (kv.rank + 5), ones.astype("float16")])
    assert pulled(kv, 3) == {5}
    kv.push([3, "half"], [[ones * kv.rank, ones], ones.astype("float16")])
    assert (pulled(kv, 3), pulled(kv, "half", "float16")) == ({6}, {3})
    summed = mx.np.ones((2, 3))
    kv.pushpull(3, summed)
    assert set(summed.asnumpy().ravel()) == {3}

    with refused(pskv.NoKeyError, "call init"):
        kv.push("absent", ones)
    with refused(pskv.MismatchError, "shape (2, 3)"):
        kv.push(3, nd.ones(6))
    with refused(pskv.ArgumentError, "a kvstore of its own"):
        kv.init(3, ones)
    with refused(pskv.ArgumentError, "use a table"):
        kv.init("rows", ones.tostype("row_sparse"))
    with refused(pskv.ArgumentError, "takes an NDArray"):
        kv.push(3, np.ones((2, 3)))
    with refused(pskv.ArgumentError, "before any key is initialised"):
        kv.set_gradient_compression({"type": "2bit"})

    coded = mx.kv.create("dist_sync")
    with refused(pskv.ArgumentError, 'takes the type "2bit"'):
        coded.set_gradient_compression({"type": "1bit"})
    coded.set_gradient_compression({"type": "2bit", "threshold": 2})
    coded.init(3, ones)
    assert pulled(coded, 3) == {1}
    for total in 0, 6, 0:
        coded.push(3, ones)
        assert pulled(coded, 3) == {total}

    lazy = mx.kv.create("dist_async")
    lazy.init(3, ones)
    with refused(pskv.ArgumentError, "needs an optimizer"):
        lazy.push(3, ones)
    with refused(pskv.ArgumentError, "cannot run AdaDelta"):
        lazy.set_optimizer(mx.optimizer.AdaDelta())
    lazy.set_optimizer(mx.optimizer.SGD(learning_rate=1))
    for _ in range(kv.rank + 1):
        lazy.push(3, ones)
    lazy._barrier()
    assert pulled(lazy, 3) == {1 - 6}


def job():
    kv = mx.kv.create("dist_device_sync")
    assert kv.num_workers == 3
    check_sync_training(kv.rank)
    expected = module_weights(None, None)
    np.testing.assert_allclose(module_weights(kv.rank, "dist_sync"), expected, atol=1e-6)
    if kv.rank == 0:
        check_optimizers_on_servers()
        check_the_stores_checkpoints()
    check_calls(kv)
    print("every check passed")


def uneven():
    """Rank 0 ends early with `kv`. With `waiting` it misses a step in a barrier, and goes on."""
    kv, waiting, ones = mx.kv.create("dist_sync"), mx.kv.create("dist"), nd.ones(2)
    kv.init(0, ones)
    waiting.init(0, ones)
    if kv.rank > 0:
        waiting.push(0, ones)
    waiting._barrier()
    with contextlib.nullcontext() if kv.rank else refused(pskv.MismatchError, "as many batches"):
        waiting.push(0, ones)
    for _ in range(1 + kv.rank):
        kv.push(0, ones)


def records(folder):
    payloads = list(map(bytes.fromhex, json.loads(Path(folder, "payloads.json").read_text())))
    plain, label, labels = (
        mx.recordio.MXRecordIO(f"{folder}/{name}.rec", "w") for name in ("plain", "label", "labels")
    )
    indexed = mx.recordio.MXIndexedRecordIO(f"{folder}/indexed.idx", f"{folder}/indexed.rec", "w")
    for i, payload in enumerate(payloads):
        plain.write(payload)
        indexed.write_idx(1000 - i, payload)
        label.write(mx.recordio.pack(mx.recordio.IRHeader(0, i, 7 * i, 0), payload))
        labels.write(mx.recordio.pack(mx.recordio.IRHeader(0, [i, -i], 7 * i, 0), payload))
    for writer in (plain, label, labels, indexed):
        writer.close()


if __name__ == "__main__":
    {"job": job, "uneven": uneven, "records": records}[sys.argv[1]](*sys.argv[2:])

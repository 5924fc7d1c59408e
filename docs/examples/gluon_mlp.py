"""A Gluon network, trained by MXNet's own Trainer on as many workers as it is given.

python gluon_mlp.py
pskv-launch -n 2 -s 2 python gluon_mlp.py
"""

import mxnet as mx
import numpy as np

import pskv.mxnet

FEATURES, CLASSES, BATCH_SIZE, STEPS = 20, 5, 32, 100


def make_batch(count: int, rng: np.random.Generator) -> tuple[mx.nd.NDArray, mx.nd.NDArray]:
    """Points scattered around one centre per class, and their classes."""
    centres = np.random.default_rng(0).standard_normal((CLASSES, FEATURES))
    labels = rng.integers(CLASSES, size=count)
    inputs = centres[labels] + rng.standard_normal((count, FEATURES))
    return mx.nd.array(inputs), mx.nd.array(labels)


def main() -> None:
    kv = pskv.mxnet.KVStore("dist_sync")  # or mx.kv.create("dist_sync")
    rng = np.random.default_rng(1 + kv.rank)

    net = mx.gluon.nn.Sequential()
    net.add(mx.gluon.nn.Dense(32, activation="relu"), mx.gluon.nn.Dense(CLASSES))
    net.initialize(mx.init.Xavier())
    trainer = mx.gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.01}, kvstore=kv)
    cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()

    for _ in range(STEPS):
        inputs, labels = make_batch(BATCH_SIZE, rng)
        with mx.autograd.record():
            loss = cross_entropy(net(inputs), labels)
        loss.backward()
        trainer.step(BATCH_SIZE * kv.num_workers)  # gradients are summed over the workers

    if kv.rank == 0:
        inputs, labels = make_batch(1000, rng)
        print(f"test accuracy {(net(inputs).argmax(axis=1) == labels).mean().asscalar():.3f}")


if __name__ == "__main__":
    main()

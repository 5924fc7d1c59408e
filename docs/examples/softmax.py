"""Softmax regression with NumPy, on as many workers as it is given.

python softmax.py
pskv-launch -n 3 -s 2 python softmax.py
"""

import numpy as np
import numpy.typing as npt

import pskv

Floats = npt.NDArray[np.float64]
Labels = npt.NDArray[np.int64]

FEATURES, CLASSES, BATCH_SIZE, EPOCHS = 20, 5, 32, 5


def make_data(count: int, seed: int, part: slice) -> tuple[Floats, Labels]:
    """A part of `count` points, scattered around one centre per class."""
    centres = np.random.default_rng(0).standard_normal((CLASSES, FEATURES))
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=count)
    inputs = centres[labels] + rng.standard_normal((count, FEATURES))
    return inputs[part], labels[part]


def gradients(w: Floats, b: Floats, inputs: Floats, labels: Labels) -> list[Floats]:
    """Of the batch's mean cross-entropy."""
    scores = inputs @ w + b
    error = np.exp(scores - scores.max(axis=1, keepdims=True))
    error /= error.sum(axis=1, keepdims=True)
    error[np.arange(len(labels)), labels] -= 1
    return [inputs.T @ error / len(labels), error.mean(axis=0)]


def main() -> None:
    with pskv.create("dist_sync") as kv:
        mine = slice(kv.rank, None, kv.num_workers)
        inputs, labels = make_data(1921, seed=1, part=mine)
        test_inputs, test_labels = make_data(1001, seed=2, part=mine)

        keys = ["w", "b"]
        first = [np.zeros((FEATURES, CLASSES)), np.zeros(CLASSES)]
        kv.init(keys, first, reduce="mean", optimizer=pskv.SGD(lr=0.1, momentum=0.9))
        kv.init("accuracy", 0.0, reduce="mean")
        w, b = kv.pull(keys)

        for epoch in range(1, EPOCHS + 1):
            for start in range(0, len(labels), BATCH_SIZE):
                x, y = inputs[start : start + BATCH_SIZE], labels[start : start + BATCH_SIZE]
                kv.set_lr(0.1 / (1 + kv.version("w") / 50))
                kv.pushpull(keys, gradients(w, b, x, y), out=[w, b], weight=len(y))

            # A worker with fewer batches sits out the last round here, then catches up.
            kv.barrier()
            kv.pull(keys, out=[w, b])

            correct = (test_inputs @ w + b).argmax(axis=1) == test_labels
            accuracy = kv.pushpull("accuracy", correct.mean(), weight=len(correct))
            if kv.rank == 0:
                print(f"epoch {epoch}: test accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()

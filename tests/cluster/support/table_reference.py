"""A table in plain Python: one rule of reference.py for each row, and one count of updates."""

import numpy as np

import reference


class SGD(reference.SGD):
    """As with PyTorch's sparse gradients, a row that appears late has a momentum of 0 so far."""


class Adam(reference.Rule):
    """PyTorch's SparseAdam, with weight decay and amsgrad as in its Adam."""

    def update(self, g, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False):
        g = g + weight_decay * self.w
        m = self.blend("m", betas[0], (1 - betas[0]) * g)
        v = self.blend("v", betas[1], (1 - betas[1]) * g * g)
        if amsgrad:
            v = self.state["max"] = np.maximum(self.state.get("max", 0), v)
        rate = lr * np.sqrt(1 - betas[1] ** self.t) / (1 - betas[0] ** self.t)
        self.w = self.w - rate * m / (np.sqrt(v) + eps)


class AdamW(Adam):
    def update(self, g, lr=1e-3, weight_decay=0.01, **others):
        self.w = self.w * (1 - lr * weight_decay)
        super().update(g, lr=lr, **others)


class RowwiseAdagrad(reference.Rule):
    def update(
        self, g, lr=0.01, lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10
    ):
        g = g + weight_decay * self.w
        s = self.blend("s", 1, np.mean(g * g), start=initial_accumulator_value)
        self.w = self.w - lr / (1 + (self.t - 1) * lr_decay) * g / (np.sqrt(s) + eps)


class Table:
    def __init__(self, rule, ids, values, **options):
        kind = globals().get(rule) or getattr(reference, rule)
        self.rows = {int(id): kind(value, **options) for id, value in zip(ids, values)}
        self.t = 0

    def step(self, pushes, mean=False, **changes):
        """One round, of (ids, gradients, weight) from each contributor."""
        sums = {}
        for ids, gradients, weight in pushes:
            for id, gradient in zip(map(int, ids), np.asarray(gradients, np.float64)):
                sums[id] = sums.get(id, 0) + (weight if mean else 1) * gradient
        divisor = sum(weight for _, _, weight in pushes) if mean else 1
        for id, total in sums.items():
            self.rows[id].t = self.t
            self.rows[id].step(total / divisor, **changes)
        self.t += 1

    def read(self, ids):
        return np.array([self.rows[int(id)].w for id in ids])

"""The update rules in plain float64 NumPy, written from their published formulas."""

import numpy as np


class Rule:
    """Holds a value, and the state of a rule whose `update` changes it."""

    def __init__(self, value, rescale=1.0, clip=None, **hyperparameters):
        self.w = np.array(value, np.float64)
        self.rescale, self.clip = rescale, clip
        self.hyperparameters = hyperparameters
        self.state = {}
        self.t = 0

    def step(self, gradient, **changes):
        self.hyperparameters.update(changes)
        g = self.rescale * np.asarray(gradient, np.float64)
        if self.clip is not None:
            g = np.clip(g, -self.clip, self.clip)
        self.t += 1
        self.update(g, **self.hyperparameters)
        return self.w

    def blend(self, name, keep, addition, start=0.0):
        self.state[name] = keep * self.state.get(name, start) + addition
        return self.state[name]


class Assign(Rule):
    def update(self, g):
        self.w = g


class Add(Rule):
    def update(self, g):
        self.w = self.w + g


class SGD(Rule):
    def update(self, g, lr=1e-3, momentum=0, dampening=0, weight_decay=0, nesterov=False):
        g = g + weight_decay * self.w
        if momentum:
            b = self.blend("b", momentum, g if self.t == 1 else (1 - dampening) * g)
            g = g + momentum * b if nesterov else b
        self.w = self.w - lr * g


class Adam(Rule):
    def update(self, g, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False):
        g = g + weight_decay * self.w
        m = self.blend("m", betas[0], (1 - betas[0]) * g)
        v = self.blend("v", betas[1], (1 - betas[1]) * g * g)
        if amsgrad:
            v = self.state["max"] = np.maximum(self.state.get("max", 0), v)
        m_hat, v_hat = m / (1 - betas[0] ** self.t), v / (1 - betas[1] ** self.t)
        self.w = self.w - lr * m_hat / (np.sqrt(v_hat) + eps)


class AdamW(Adam):
    def update(self, g, lr=1e-3, weight_decay=0.01, **others):
        self.w = self.w * (1 - lr * weight_decay)
        super().update(g, lr=lr, **others)


class Adagrad(Rule):
    def update(
        self, g, lr=0.01, lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10
    ):
        g = g + weight_decay * self.w
        s = self.blend("s", 1, g * g, start=initial_accumulator_value)
        self.w = self.w - lr / (1 + (self.t - 1) * lr_decay) * g / (np.sqrt(s) + eps)


class RMSprop(Rule):
    def update(self, g, lr=0.01, alpha=0.99, eps=1e-8, weight_decay=0, momentum=0, centered=False):
        g = g + weight_decay * self.w
        v = self.blend("v", alpha, (1 - alpha) * g * g)
        if centered:
            v = v - self.blend("mean", alpha, (1 - alpha) * g) ** 2
        self.w = self.w - lr * self.blend("b", momentum, g / (np.sqrt(v) + eps))


class FTRL(Rule):
    def update(self, g, lr=0.1, l1=0.01, beta=1.0, weight_decay=0):
        before = self.state.get("n", 0)
        n = self.blend("n", 1, g * g)
        z = self.blend("z", 1, g - self.w * (np.sqrt(n) - np.sqrt(before)) / lr)
        shrunk = np.sign(z) * np.maximum(np.abs(z) - l1, 0)
        self.w = -shrunk / ((beta + np.sqrt(n)) / lr + weight_decay)


def noise(seed, shape, dtype=np.float64):
    """The same normal deviates in every process. `seed` is a number or a tuple of them."""
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)

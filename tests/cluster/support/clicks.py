"""Sparse examples with a known true model, and NumPy references for the sparse trainer."""

import numpy as np


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def auc(labels, scores, weights=None):
    """By counting, for each positive, the negatives below it and those level with it."""
    labels = np.asarray(labels) > 0
    weights = np.ones(len(labels)) if weights is None else weights
    order = np.argsort(scores[~labels])
    negatives = scores[~labels][order]
    below = np.concatenate([[0], np.cumsum(weights[~labels][order])])
    wins = sum(
        below[np.searchsorted(negatives, scores[labels], side)] for side in ("left", "right")
    )
    return weights[labels] @ wins / 2 / weights[labels].sum() / below[-1]


def log_loss(labels, logits, weights=None):
    return np.average(np.logaddexp(0, np.where(labels > 0, -logits, logits)), weights=weights)


class Clicks:
    """Each example has one id from each field. An id's true weight is normal, with its field's
    spread. `fields` holds pairs of the number of ids and that spread."""

    def __init__(self, fields):
        rng = np.random.default_rng(0)
        self.sizes = np.array([size for size, _ in fields])
        self.weights = np.concatenate(
            [rng.standard_normal(size, np.float32) * spread for size, spread in fields]
        )

    def draw(self, count, seed):
        """Returns ids, labels and true logits."""
        rng = np.random.default_rng(seed)
        starts = (np.cumsum(self.sizes) - self.sizes).astype(np.int32)
        ids = starts + rng.integers(self.sizes, size=(count, len(self.sizes)), dtype=np.int32)
        logits = self.weights[ids].sum(1) - 1.5
        return ids, (rng.random(count) < sigmoid(logits)).astype(np.uint8), logits


def libsvm_bytes(ids, labels):
    """Ids of eight digits without values, made with no loop over the examples."""
    words = np.full((*ids.shape, 9), ord(" "), np.uint8)
    fours = np.array([b"%04d" % n for n in range(10000)]).view(np.uint8).reshape(-1, 4)
    words[..., 1:5], words[..., 5:] = fours[ids // 10000], fours[ids % 10000]
    ends = np.full(len(ids), ord("\n"), np.uint8)
    return np.column_stack([labels + ord("0"), words.reshape(len(ids), -1), ends]).tobytes()


def logits_by_definition(x, rows, bias):
    """Goes through every pair of features. `rows` holds each one's weight, then its factors."""
    pairs = np.triu(rows[:, 1:] @ rows[:, 1:].T, 1)
    return bias + x @ rows[:, 0] + ((x @ pairs) * x).sum(1)


def numerical_gradient(loss, parameters):
    """Central differences, so that the reference shares no derivation with the trainer."""
    steps = 1e-5 * np.eye(len(parameters))
    return np.array([loss(parameters + h) - loss(parameters - h) for h in steps]) / 2e-5


def _mix(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def first_row(seed, row_id, dim):
    """A new row of the factorisation machine's table: Marsaglia's method on SplitMix64."""
    name_hash = _mix(_mix(_mix(9) ^ int.from_bytes(b"features", "little")))
    state, row = _mix(_mix(name_hash + _mix(seed)) ^ _mix(row_id)), []
    while len(row) < dim:
        state += 0x9E3779B97F4A7C15
        pair = np.array(divmod(_mix(state), 2**32)) / 2**31 - 1
        if 0 < (radius := pair @ pair) < 1:
            row.extend(0.01 * pair * np.sqrt(-2 * np.log(radius) / radius))
    return row[:dim]

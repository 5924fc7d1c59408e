"""The only worker of the stream's benchmark: `stream_worker.py ORDER`, which is JSON (see main).

It trains a click model on ids that drift, and prints its table's size after each fifth of the
stream, and its AUC in the last fifth, where each example is scored before it is trained on.
"""

import json
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import pskv

FIELDS, DIM, BATCH, HIDDEN = 8, 64, 1024, 64
ZIPF = 1.15
ID_LIFE_STEPS = 2000
EFFECT_STD, BASE_LOGIT = 0.5, -1.5
ROWS_LR, TOWER_LR = 0.05, 0.001
PARTS = 5


def mix(words):
    words = (words ^ words >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> 27) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> 31


def draw(rng, step):
    """Each rank of a field's power law gets a new id now and then, at a time of its own. An id has
    a fixed true effect on the logit."""
    ranks = mix(
        mix(rng.zipf(ZIPF, (BATCH, FIELDS)).astype(np.uint64)) + np.arange(FIELDS, dtype="u8")
    )
    ids = mix(ranks + (ranks % ID_LIFE_STEPS + step) // ID_LIFE_STEPS)
    effects = (mix(ids) / 2.0**64 - 0.5) * 12**0.5 * EFFECT_STD
    return ids, rng.random(BATCH) < 1 / (1 + np.exp(-BASE_LOGIT - effects.sum(1)))


def auc(labels, scores):
    negatives = np.sort(scores[~labels])
    below = sum(np.searchsorted(negatives, scores[labels], side) for side in ("left", "right"))
    return below.mean() / 2 / len(negatives)


def main(steps, options):
    torch.manual_seed(0)
    tower = nn.Sequential(
        nn.Flatten(), nn.Linear(FIELDS * DIM, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1)
    )
    optimizer = torch.optim.Adam(tower.parameters(), lr=TOWER_LR)
    rng, sizes, scored = np.random.default_rng(0), [], []
    with pskv.create("dist_sync") as kv:
        kv.init_table("t", DIM, optimizer=pskv.RowwiseAdagrad(lr=ROWS_LR), **options)
        for step in range(steps):
            ids, labels = draw(rng, step)
            rows = kv.pull_rows("t", ids, torch.empty(*ids.shape, DIM)).requires_grad_()
            logits = tower(rows).squeeze(1)
            optimizer.zero_grad()
            functional.binary_cross_entropy_with_logits(
                logits, torch.tensor(labels).float()
            ).backward()
            optimizer.step()
            kv.push_rows("t", ids, rows.grad)
            if step >= steps - steps // PARTS:
                scored.append((labels, logits.detach().numpy()))
            if (step + 1) % (steps // PARTS) == 0:
                sizes.append(vars(kv.table_stats("t")))
        result = {"sizes": sizes, "auc": auc(*map(np.concatenate, zip(*scored)))}
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

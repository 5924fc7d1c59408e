"""Each update rule with options that cover its branches, for dense keys and for tables."""

import numpy as np

RULES = [
    ("Add", {}),
    ("Add", {"rescale": -0.5, "clip": 0.4}),
    ("Assign", {}),
    ("Assign", {"rescale": 2, "clip": 1.5}),
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.1, "rescale": 0.25, "clip": 0.3}),
    ("SGD", {"lr": 0.05, "momentum": 0.9}),
    ("SGD", {"lr": 0.05, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.02, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.02, "betas": (0.9, 0.5), "amsgrad": True, "rescale": 3, "clip": 2}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.02, "betas": (0.7, 0.6), "eps": 0.1, "weight_decay": 0.3, "amsgrad": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.2, "lr_decay": 0.05, "weight_decay": 0.1, "eps": 0.01}),
    ("Adagrad", {"lr": 0.2, "initial_accumulator_value": 4, "clip": 1}),
    ("RMSprop", {}),
    ("RMSprop", {"lr": 0.02, "alpha": 0.8, "eps": 0.01, "weight_decay": 0.1}),
    ("RMSprop", {"lr": 0.002, "momentum": 0.9}),
    ("RMSprop", {"lr": 0.002, "alpha": 0.9, "momentum": 0.5, "centered": True}),
    ("FTRL", {}),
    ("FTRL", {"lr": 0.3, "l1": 2, "beta": 0.5, "weight_decay": 0.7, "rescale": 0.5}),
]


def lr_changes(name, options, step):
    """Every step has another rate, except that a rule with no options keeps its default."""
    return {"lr": options["lr"] * (1 + np.cos(step / 5) / 2)} if "lr" in options else {}

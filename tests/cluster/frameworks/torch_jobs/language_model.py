"""Runs a script of the Trainer's, and prints its losses and bytes: language_model.py SCRIPT."""

import json
import runpy
import sys

import torch  # noqa: F401 (its C++ library must be the first)
import transformers

import traffic


class Counting(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.sent = []

    def on_step_begin(self, *_, **__):
        self.before = traffic.sent_and_received()[0]

    def on_optimizer_step(self, *_, **__):
        self.sent.append(traffic.sent_and_received()[0] - self.before)

    def on_train_end(self, args, state, control, model, **_):
        trained = sum(each.nbytes for each in model.parameters() if each.requires_grad)
        losses = [entry["loss"] for entry in state.log_history if "loss" in entry]
        if state.is_world_process_zero:
            print("result", json.dumps({"sent": self.sent, "trained": trained, "losses": losses}))


transformers.trainer.DEFAULT_CALLBACKS.append(Counting)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")

"""on_servers=True: the servers hold the weights and the optimizer's state, and step."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, optim

from .._errors import ArgumentError
from .._keys import RuleKeeper
from .._optimizers import Optimizer
from ._exchange import Exchange, Pass, Slot, zero_gradient
from ._guarded_grad import GuardedGrad, Held, Sent, guard_grad, unguard_grad
from ._rules import has_state, server_rule
from ._staging import Staged, copy_back, pull_into
from ._used_parameters import NONFINITE, USED, Flags, Tally
from ._wrapper import Closure

_LEAVE_EARLY = (
    "with on_servers=True, gradients leave during backward and cannot be called back. "
    "With overlap=False they wait for step()"
)


def check_optimizer(optimizer: optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        server_rule(optimizer, group)
        if any(parameter.is_complex() for parameter in group["params"]):
            raise ArgumentError("the servers cannot step complex numbers: use on_servers=False")
    if has_state(optimizer):
        raise ArgumentError(
            "the optimizer has state, which the servers would not get: give on_servers=True a "
            "new optimizer"
        )


class ServerStep(Exchange):
    """The servers apply what is pushed, so gradients wait for step() where a GradScaler may yet
    change or drop them. They wait in the first step too, which shows whether there is a
    GradScaler."""

    takes_whole_model = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._keeper = RuleKeeper(self._peers.kv, "change the torch optimizer's parameter group")
        self._has_stepped = False
        self._guarded: dict[Slot, GuardedGrad | None] = {}  # the next step's slots, and their .grad
        self._unused: set[Slot] = set()
        self._rules: list[Optimizer] = []  # by group, as the store has them
        self._versions: dict[Slot, int] = {}  # of each parameter, when it was the servers' value

    def _create_keys(self, slots: list[Slot]) -> None:
        check_optimizer(self._optimizer)
        values = [Staged(slot.parameter).host() for slot in slots]
        keys = self._peers.create_weight_keys([slot.name for slot in slots], values)
        self._keeper.keep(keys)
        for slot, key in zip(slots, keys):
            # A restore may have made the key earlier, so check_untouched must look.
            slot.key, self._versions[slot] = key, -1
        self._rules = []

    def _current_rules(self) -> list[Optimizer]:
        return [server_rule(self._optimizer, group) for group in self._optimizer.param_groups]

    def _set_rules(self) -> None:
        rules = self._current_rules()
        for number, rule in enumerate(rules):
            if [rule] != self._rules[number : number + 1]:
                keys = [slot.key for slot in self.dense_slots() if slot.group == number]
                self._keeper.set_optimizer(rule, [key for key in keys if key is not None])
        self._rules = rules

    # ---- Weights ----

    def served_names(self) -> list[str]:
        return [slot.name for slot in self.dense_slots() if slot.key is not None]

    def pull(self, names: set[str]) -> list[Tensor]:
        """Brings these parameters up to date, and returns them."""
        slots = [slot for slot in self.dense_slots() if slot.name in names]
        self.need_keys(slots)
        parameters = [slot.parameter for slot in slots]
        pull_into(self._peers.kv, [slot.key or "" for slot in slots], parameters)
        self._note_versions(slots)
        return parameters

    def catch_up(self, passes: int) -> None:
        super().catch_up(passes)
        self._note_versions(self.dense_slots())
        self._rules = []

    def _note_versions(self, slots: list[Slot]) -> None:
        self._versions.update((slot, slot.parameter._version) for slot in slots)

    def check_untouched(self) -> None:
        """Refuses a parameter that the program has changed, since a step would undo that."""
        slots = [slot for slot in self.dense_slots() if slot.key is not None]
        for slot in slots if self.lockstep else ():
            if self._versions.get(slot, slot.parameter._version) == slot.parameter._version:
                continue
            served = torch.empty_like(slot.parameter)
            pull_into(self._peers.kv, [slot.key or ""], [served])
            if not torch.equal(served, slot.parameter):
                raise ArgumentError(
                    f'parameter "{slot.name}" was changed here, but with on_servers=True the '
                    "servers hold its value: load weights before wrapping the optimizer"
                )
        self._note_versions(slots)

    # ---- Backward ----

    def check_nothing_is_sent(self, call: str) -> None:
        super().check_nothing_is_sent(call)
        if self._outbox.keys:
            raise ArgumentError(f"{call} came before step(), but {_LEAVE_EARLY}")

    def _before_gradients(self) -> None:
        for slot, guarded in self._guarded.items():
            is_there = guarded is not None and slot.parameter.grad is guarded
            if self._outbox.keys or (is_there and not getattr(guarded, "was_zeroed", False)):
                raise ArgumentError(
                    "on_servers=True takes one backward pass for each step: to accumulate, run "
                    "the earlier ones in `with optimizer.no_sync():`"
                )
            if guarded is not None and is_there:
                slot.parameter.grad = unguard_grad(guarded)
        self._guarded = {}

    def _begin(self) -> Pass:
        if self._pass is not None:
            return self._pass
        now = super()._begin()
        self.check_untouched()
        self._set_rules()
        return now

    def _send_early(self, slot: Slot, now: Pass) -> None:
        if self._has_stepped and slot.key is not None and slot.parameter.grad is not None:
            self._outbox.add(slot.key, slot.parameter.grad, now.weight, -slot.index)

    def _mark(self, slot: Slot, now: Pass, flags: Flags) -> None:
        assert slot.parameter.grad is not None
        flags[USED] = 1
        if slot.key not in self._outbox.keys:
            gradient = slot.parameter.grad = unguard_grad(slot.parameter.grad).to_dense()
            flags[NONFINITE] = not gradient.isfinite().all()
        elif slot in now.seen_again:
            raise ArgumentError(
                f'the gradient of "{slot.name}" came in several parts, but {_LEAVE_EARLY}'
            )

    def _finish(self, now: Pass, tally: Tally) -> None:
        self._guarded, self._unused = {}, set()
        for slot in self.dense_slots():
            parameter, flags = slot.parameter, tally.flags[slot.index]
            if not self._takes_part(slot, tally):
                parameter.grad = None
                continue
            if not flags[USED]:
                self._unused.add(slot)
            gradient = parameter.grad
            if gradient is None or now.weight == 0:
                gradient = zero_gradient(parameter)
            was_sent = slot.key in self._outbox.keys
            if flags[NONFINITE] and not was_sent:
                # As a mean would be NaN: every worker's GradScaler must see any one's overflow.
                gradient = torch.full_like(gradient, torch.nan)
            guarded = guard_grad(gradient.to_dense(), Sent if was_sent else Held)
            parameter.grad = self._guarded[slot] = guarded
        self._share_buffers(tally)

    # ---- The step ----

    def step(self, closure: Closure | None) -> Any:
        loss = None if closure is None else self._evaluate(closure)
        self.synchronize()
        # Runs the optimizer's hooks around it.
        optim.Optimizer.profile_hook_step(lambda _: self._apply())(self._optimizer)
        return loss

    def _check_sent_still_holds(self) -> None:
        if self._current_rules()[: len(self._rules)] != self._rules:
            raise ArgumentError(f"a hyperparameter changed after backward, but {_LEAVE_EARLY}")
        for slot, guarded in self._guarded.items():
            if isinstance(guarded, Sent) and slot.parameter.grad is not guarded:
                raise ArgumentError(
                    f'the gradient of "{slot.name}" was changed, but {_LEAVE_EARLY}'
                )

    def _apply(self) -> None:
        assert self.synced_weight is not None
        if self._outbox.keys:
            self._check_sent_still_holds()
        slots, self._guarded = list(self._guarded), {}
        if any(slot.key is None for slot in slots):
            self.need_keys(slots)
            self.check_untouched()
        self._set_rules()
        for slot in slots:
            gradient, slot.parameter.grad = slot.parameter.grad, None
            if slot.key is None or slot.key in self._outbox.keys:
                continue
            weight = 0 if gradient is None or slot in self._unused else self.synced_weight
            gradient = zero_gradient(slot.parameter) if gradient is None else unguard_grad(gradient)
            self._outbox.add(slot.key, gradient, weight, -slot.index)
        self._peers.updated.update(slot.name for slot in slots)
        self._outbox.flush()
        tickets = self._push_tables()
        values, skipped = self._outbox.collect()
        for slot in slots:
            copy_back(slot.parameter, values[slot.key or ""])
        self._note_versions(slots)
        self._has_stepped = True
        for ticket in tickets:
            ticket.wait()
        if skipped is not None:
            raise skipped

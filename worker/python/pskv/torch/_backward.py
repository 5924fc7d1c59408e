"""Runs work at the end of a backward pass, before it returns."""

from __future__ import annotations

import threading
from typing import Any, Protocol

import torch

from ._compiling import uncompiled


class Task(Protocol):
    order: int  # the same on every worker

    def announce(self) -> None:
        """Sends what the other workers wait for, without waiting for them."""

    def complete(self) -> None: ...


_lock = threading.Lock()
_tasks: dict[int, list[Task]] = {}  # by the id of the pass


def after_backward(task: Task) -> None:
    """Has `task` run once when this backward pass ends, however often a hook asks."""
    number = torch._C._current_graph_task_id()
    with _lock:
        if number not in _tasks:
            _tasks[number] = []
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(lambda: _finish(number))
        if task not in _tasks[number]:
            _tasks[number].append(task)


@uncompiled
def _finish(number: int) -> None:
    with _lock:
        # Hooks fire in another order on each worker, and all must wait in the same one.
        tasks = sorted(_tasks.pop(number), key=lambda task: task.order)
    node = torch._C._current_autograd_node()
    if node is not None:
        _hand_over(tasks, node)
        return
    for task in tasks:
        task.announce()
    for task in tasks:
        task.complete()


def _hand_over(tasks: list[Task], node: Any) -> None:
    """Defers the tasks to the outer pass, for a pass that ran inside a node of another, as a
    reentrant checkpoint's does."""

    def hook(*gradients: object) -> None:
        while tasks:
            after_backward(tasks.pop())

    node.register_hook(hook)

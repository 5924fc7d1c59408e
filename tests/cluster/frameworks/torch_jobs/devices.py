"""A model on a GPU that is not the current one, with stand-ins for torch.cuda."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import checks
import torch
from torch import nn

from pskv.torch import _staging


def on_gpu(index):
    return SimpleNamespace(is_cuda=True, device=torch.device("cuda", index))


def check_random_state_follows_the_model_to_another_device(kv):
    class Placed(nn.Linear):
        def buffers(self):
            return [on_gpu(self.index)]

    current = on_gpu(0).device
    generators = {index: torch.tensor([index]) for index in range(3)}
    with mock.patch.multiple(
        torch.cuda,
        is_initialized=lambda: True,
        get_rng_state=lambda device=current: generators[device.index],
        set_rng_state=lambda state, device=current: generators.update({device.index: state}),
    ):
        model, optimizer = checks.wrapped(kv, lambda: Placed(6, 3))
        model.index = 1
        optimizer.save("placed")
        model.index = 2
        optimizer.restore("placed")
    assert [state.item() for state in generators.values()] == [0, 1, 1]


def check_a_copy_starts_on_the_tensors_device(kv):
    current, entered_on = [on_gpu(0).device], []

    @contextlib.contextmanager
    def device(wanted):
        current.append(wanted)
        yield
        current.pop()

    def stream(_):
        entered_on.append(current[-1])
        return contextlib.nullcontext()

    streams = {"Stream": mock.Mock(), "current_stream": mock.Mock()}
    with mock.patch.multiple(torch.cuda, device=device, stream=stream, **streams):
        _staging.start_copy(mock.Mock(), on_gpu(1))
    assert entered_on == [on_gpu(1).device]
    for each in streams.values():
        each.assert_called_once_with(on_gpu(1).device)


if __name__ == "__main__":
    checks.run(globals())

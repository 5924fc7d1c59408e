"""PyTorch's tensors in the store's own calls, which take them by DLPack."""

import functools

import checks
import pytest
import torch
from checks import new_key

import pskv
from pskv import _tensors

refused = functools.partial(pytest.raises, pskv.ArgumentError)


def check_every_dtype_travels_without_a_copy(kv):
    for dtype in (torch.bfloat16, torch.half, torch.float, torch.double, torch.int, torch.long):
        key, base = new_key(), torch.arange(-9, 9).to(dtype)
        value, out = base[6:].view(3, 4), torch.zeros(13, dtype=dtype)
        assert _tensors.to_read(value, "").ctypes.data == value.data_ptr()
        kv.init(key, torch.zeros_like(value))
        assert kv.describe(key).dtype == str(dtype).removeprefix("torch.")
        kv.pushpull(key, value, out=out[1:].view(3, 4))
        assert out.tolist() == [0, *(kv.num_workers * value).flatten().tolist()]


def check_awkward_tensors_are_converted_as_values_and_refused_as_outs(kv):
    key, plain = new_key(), torch.arange(9.0).view(3, 3)
    kv.init(key, plain)
    for tensor in [
        plain.t(),
        plain[0].expand(3, 3),
        torch.arange(18.0).view(3, 6)[:, ::2],
        plain.clone().requires_grad_(),
        plain._neg_view(),
    ]:
        assert kv.pushpull(key, tensor).tolist() == (kv.num_workers * tensor).tolist()
        with refused():
            kv.pull(key, out=tensor)


def check_what_no_key_can_take(kv):
    key, plain = new_key(), torch.ones(2, 2, dtype=torch.half)
    kv.init(key, plain)
    for tensor in (plain.bfloat16(), plain.view(torch.int16), plain.view(4), plain.bool()):
        with pytest.raises(pskv.MismatchError):
            kv.push(key, tensor)
    for tensor in (plain.to_sparse(), plain.to("meta"), plain.to(torch.float8_e5m2)):
        with refused():
            kv.push(key, tensor)


def check_a_ticket_keeps_its_tensor(kv):
    key = new_key()
    kv.init(key, torch.zeros(1 << 20))
    ticket = kv.pushpull_async(key, torch.ones(1 << 20))
    torch.full((1 << 20,), 7.0)
    assert (ticket.wait() == kv.num_workers).all()


if __name__ == "__main__":
    checks.run(globals())

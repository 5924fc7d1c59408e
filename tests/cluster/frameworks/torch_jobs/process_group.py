"""The "pskv" back end, with gloo as the reference: process_group.py DEVICE."""

import datetime
import itertools
import sys
import time
import weakref

import checks
import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import pskv

DEVICE = sys.argv[1]
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]
# PyTorch 2.13 renamed these two, and warns of the old names.
ALL_GATHER_SINGLE = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
REDUCE_SCATTER_SINGLE = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def drawn(shape, dtype, rank, seed=0):
    """Small integers, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(100 * seed + rank)
    return torch.randint(0 if dtype == torch.bool else -4, 2, shape, generator=generator).to(dtype)


def assert_as_gloo(call, *tensors):
    ours = [each.to(DEVICE, copy=True) for each in tensors]
    call(*ours, None)
    call(*tensors, GLOO)
    torch.testing.assert_close([each.cpu() for each in ours], [*tensors], rtol=0, atol=0)


def check_every_reduction_and_dtype(kv):
    arithmetic = [ReduceOp.SUM, ReduceOp.MAX, ReduceOp.MIN, ReduceOp.PRODUCT]
    bitwise = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
    for op, dtype in [
        *itertools.product(arithmetic, FLOATS + INTEGERS),
        *itertools.product(bitwise, INTEGERS),
        (ReduceOp.SUM, torch.complex64),
    ]:
        tensor = drawn((3, 5), dtype, kv.rank)
        assert_as_gloo(lambda each, group, op=op: dist.all_reduce(each, op, group), tensor)
    # Gloo has no mean, and NCCL's of integers drops the fraction.
    for dtype, expected in [(torch.float64, 5 / 3), (torch.int64, 1)]:
        mean = torch.tensor(kv.rank**2, dtype=dtype, device=DEVICE)
        dist.all_reduce(mean, ReduceOp.AVG)
        assert mean == expected


def check_any_size(kv):
    for size in (0, 1, 255, 256, 257, 1023, 70_001, 2**20, 5 * 2**20 + 777):
        tensor = drawn((size,), torch.float32, kv.rank)
        assert_as_gloo(lambda each, group: dist.all_reduce(each, group=group), tensor)


def check_broadcasts_and_gathers_keep_every_bit(kv):
    special = torch.tensor([-0.0, torch.nan, torch.inf, kv.rank], device=DEVICE)
    dist.broadcast(special, 1)
    assert repr(special.tolist()) == "[-0.0, nan, inf, 1.0]"
    for dtype, shape in itertools.product(
        [torch.float64, torch.bfloat16, torch.uint8, torch.bool, torch.complex128],
        [(), (0,), (7,), (301, 3)],
    ):
        tensor, size = drawn(shape, dtype, kv.rank), kv.num_workers
        assert_as_gloo(lambda each, group: dist.broadcast(each, 2, group), tensor.clone())
        outputs = [torch.zeros_like(tensor) for _ in range(size)]
        assert_as_gloo(
            lambda x, *rest: dist.all_gather([*rest[:-1]], x, rest[-1]), tensor, *outputs
        )
        joined = tensor.new_zeros(size * tensor.numel())
        assert_as_gloo(ALL_GATHER_SINGLE, joined, tensor.flatten())


def check_only_the_root_gets_a_reduction_or_a_gather(kv):
    own, is_root = torch.tensor([1.0 + kv.rank], device=DEVICE), kv.rank == 1
    outputs, objects = [torch.zeros_like(own) for _ in range(3)], [None] * 3
    dist.gather(own, outputs if is_root else None, 1)
    dist.gather_object("x" * kv.rank, objects if is_root else None, 1)
    dist.reduce(own, 1)
    assert own == (6 if is_root else 1 + kv.rank)
    assert not is_root or (torch.cat(outputs).tolist(), objects) == ([1, 2, 3], ["", "x", "xx"])


def check_objects(kv):
    gathered, given = [None] * kv.num_workers, [{"from": kv.rank}]
    dist.all_gather_object(gathered, "x" * 3000 * kv.rank)
    dist.broadcast_object_list(given, src=1)
    assert gathered == ["x" * 3000 * rank for rank in range(kv.num_workers)]
    assert given == [{"from": 1}]


def check_views_parameters_and_inference_mode(kv):
    matrix = torch.ones(4, 6, device=DEVICE)
    dist.all_reduce(matrix[:, ::2])
    assert matrix[1].tolist() == [kv.num_workers, 1] * 3
    parameter = torch.nn.Parameter(torch.full((2,), float(kv.rank), device=DEVICE))
    dist.broadcast(parameter, 1, async_op=True).wait()
    assert parameter.tolist() == [1, 1]
    with torch.inference_mode():
        count = torch.tensor([kv.rank], device=DEVICE)
        dist.all_reduce(count, ReduceOp.MAX, async_op=True).wait()
    assert count == kv.num_workers - 1


def check_a_result_comes_after_the_callers_own_work(kv):
    tensor = torch.empty(1000, device=DEVICE)
    for value in range(4):
        if DEVICE == "cuda" and kv.rank != 0:
            torch.cuda._sleep(400_000_000)
        tensor.fill_(-1 if kv.rank else value)
        dist.broadcast(tensor, 0)
        assert tensor.eq(value).all()


def check_calls_return_before_the_others_come(kv):
    tensors = [torch.full((1000 * n,), float(n), device=DEVICE) for n in range(40)]
    if kv.rank == 0:
        dist.barrier(GLOO)
    works = [dist.all_reduce(each, async_op=True) for each in tensors]
    if kv.rank != 0:
        assert not any(work.is_completed() for work in works)
        dist.barrier(GLOO)
    for n, work in reversed([*enumerate(works)]):
        (result,) = work.get_future().wait()
        assert result.eq(n * kv.num_workers).all() and result.data_ptr() == tensors[n].data_ptr()


def check_a_barrier_waits_and_leaves_rounds_alone(kv):
    kv.init("late", 0.0, mode="async", optimizer=pskv.Add())
    kv.init("open", 0.0)
    ticket = kv.pushpull_async("open", 1.0) if kv.rank == 1 else None
    if kv.rank == 0:
        time.sleep(0.3)
        kv.pushpull("late", 1.0)
    dist.barrier()
    assert kv.pull("late") == 1
    assert (ticket or kv.pushpull_async("open", 1.0)).wait() == kv.num_workers


def check_an_ended_call_keeps_no_tensor(kv):
    for is_async in (False, True):
        tensor = torch.ones(3)
        work, watcher = dist.all_reduce(tensor, async_op=is_async), weakref.ref(tensor)
        assert work is None or work.wait()
        del tensor, work
        deadline = time.monotonic() + 60
        while watcher() is not None:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def check_what_it_lacks_raises_by_name(kv):
    one, each = torch.ones(1), [torch.ones(1)] * kv.num_workers
    many, root = torch.ones(kv.num_workers), kv.rank == 0
    for name, call in {
        "scatter": lambda: dist.scatter(one, each if root else None, 0),
        "reduce_scatter": lambda: dist.reduce_scatter(one, each),
        "reduce_scatter_tensor": lambda: REDUCE_SCATTER_SINGLE(one, many),
        "all_to_all": lambda: dist.all_to_all(each, each),
        "all_to_all_single": lambda: dist.all_to_all_single(many, many),
        "send": lambda: dist.send(one, (kv.rank + 1) % kv.num_workers),
        "recv": lambda: dist.recv(one),
        "all_reduce of sparse tensors": lambda: dist.all_reduce(one.to_sparse()),
    }.items():
        with pytest.raises(NotImplementedError, match=f'"pskv" back end has no {name}. '):
            call()
    if kv.rank < 2:
        with pytest.raises(NotImplementedError, match="no groups of only some ranks"):
            dist.new_group([0, 1])
    else:
        dist.new_group([0, 1])
    dist.barrier()


def check_other_back_ends_work_as_before(kv):
    tensor = torch.ones(1)
    dist.all_reduce(tensor, group=dist.new_group(backend="cpu:gloo"))
    assert tensor == kv.num_workers and dist.get_backend() == "pskv"


def check_calls_that_differ_fail_in_every_rank(kv):
    for sizes in ([4, 4, 5], [4, 9000, 9000]):
        group = dist.new_group()
        with pytest.raises(pskv.MismatchError, match="is in another call, or has another size"):
            dist.all_reduce(torch.ones(sizes[kv.rank]), group=group)
        work = dist.barrier(group, async_op=True)
        for wait in (work.wait, work.get_future().wait):
            with pytest.raises(Exception, match="an earlier call on this process group failed"):
                wait()
        kv.barrier()


def check_a_sum_never_lacks_a_rank(kv):
    group = dist.new_group()
    dist.all_reduce(torch.ones(2), group=group)
    if kv.rank != 1:
        with pytest.raises(
            pskv.MismatchError, match=r"rank 1 took no part in all_reduce\(SUM\) of 2"
        ):
            dist.all_reduce(torch.ones(2), group=group)


def check_the_timeout_applies(kv):
    group = dist.new_group(timeout=datetime.timedelta(seconds=0.2))
    if kv.rank == 0:
        with pytest.raises(TimeoutError, match=r"has waited in barrier for 0\.2 s"):
            dist.barrier(group)
    dist.barrier(GLOO)


dist.init_process_group("pskv")
GLOO = dist.new_group(backend="gloo")
with pytest.raises(pskv.ArgumentError, match=r"call pskv\.create before it"):
    pskv.create("dist_async")
checks.run(globals())
dist.destroy_process_group()

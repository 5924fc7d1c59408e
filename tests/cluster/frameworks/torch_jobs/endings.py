"""Ways to end a job of two workers: endings.py CASES, a JSON object with each case's variables.

Importing torch is slow, so this forks the workers of one job after another. It prints their exit
statuses and their stderr.
"""

import copy
import functools
import gc
import json
import os
import signal
import sys
import warnings
from pathlib import Path

import checks
import torch
from checks import train, wait_for, wrapped

import pskv


def local_sgd(kv):
    model = checks.mlp()
    return model, pskv.torch.LocalSGD(checks.sgd(model), model, kv, local_steps=3)


KINDS = {
    "default": wrapped,
    "on_servers": functools.partial(wrapped, on_servers=True),
    "local": local_sgd,
}


def trained(kv, wrap, *steps):
    model, optimizer = wrap(kv)
    train(kv, model, optimizer, range(steps[kv.rank]))
    return model, optimizer


def evaluate(model):
    with torch.no_grad():
        model(checks.batch(0, 0)[0])


def equal(kv, wrap):
    trained(kv, wrap, 6, 6)


def uneven(kv, wrap):
    trained(kv, wrap, 3, 6)


def empty_shard(kv, wrap):
    with kv:
        trained(kv, wrap, 3, 0)


def barrier(kv, wrap):
    trained(kv, wrap, 3, 6)
    kv.barrier()


def barriers_with_equal_totals(kv, wrap):
    model, optimizer = trained(kv, wrap, 3, 6)
    kv.barrier()
    train(kv, model, optimizer, range(3 if kv.rank else 6))
    kv.barrier()


def only_one_joins(kv, wrap):
    _, optimizer = trained(kv, wrap, 3, 6)
    kv.rank or optimizer.join()


def one_goes_on_alone(kv, wrap):
    """Rank 0 can go on only once the other has ended."""
    others = wrap(kv)
    model, _ = trained(kv, wrap, 3, 3)
    if kv.rank:
        kv.close()
        Path("closed").touch()
        return
    wait_for(Path("closed"))
    evaluate(model)
    assert kv.allgather(b"") == [b"", None]
    train(kv, *others, range(3))
    trained(kv, wrap, 3)


def killed(kv, wrap):
    trained(kv, wrap, 3, 6)
    kv.rank or os.kill(os.getpid(), signal.SIGKILL)


def exits_with_3(kv, wrap):
    trained(kv, wrap, 3, 6)
    kv.rank or sys.exit(3)


def closes_and_exits_with_3(kv, wrap):
    trained(kv, wrap, 3, 6)
    try:
        kv.rank or int("no number")
    except ValueError:
        kv.close()
        sys.exit(3)


def within_a_round(kv, wrap):
    trained(kv, wrap, 4, 4)


def stops(kv, wrap, steps=(4, 4)):
    model, optimizer = trained(kv, wrap, *steps)
    optimizer.save("ckpt")
    return model, optimizer


def stops_at_other_steps(kv, wrap):
    stops(kv, wrap, (3, 7))


def stops_while_one_joins(kv, wrap):
    model, optimizer = trained(kv, wrap, 3, 6)
    optimizer.save("ckpt") if kv.rank else optimizer.join()
    return model, optimizer


def stops_while_one_joins_and_trains_on(kv, wrap):
    model, optimizer = stops_while_one_joins(kv, wrap)
    kv.rank or train(kv, model, optimizer, range(9))


def stops_while_one_joins_and_saves(kv, wrap):
    _, optimizer = stops_while_one_joins(kv, wrap)
    assert optimizer.stopped == (kv.rank == 0)
    if optimizer.stopped:
        optimizer.save("ckpt")
        assert len(list(Path("ckpt").glob("checkpoint-*"))) == 1


def one_leaves_and_the_other_saves_on(kv, wrap):
    model, optimizer = trained(kv, wrap, 3, 3)
    optimizer.join()
    optimizer.save("ckpt")
    if kv.rank:
        train(kv, model, optimizer, range(3))
        optimizer.save("ckpt")
        os._exit(0)  # the error must not wait for the end


def one_restores_the_best_at_the_end(kv, wrap):
    model, optimizer = trained(kv, wrap, 3, 3)
    optimizer.join()
    optimizer.save("best")
    best = copy.deepcopy(model.state_dict())
    train(kv, model, optimizer, range(3))
    optimizer.join()
    if kv.rank == 0:
        optimizer.restore("best")
        checks.assert_close(model.state_dict(), best)


def one_saves_at_the_end(kv, wrap, joins=True):
    _, optimizer = trained(kv, wrap, 3, 3)
    joins and optimizer.join()
    kv.rank or optimizer.save(f"../{joins}", position=0)


def one_saves_at_the_end_with_no_join(kv, wrap):
    one_saves_at_the_end(kv, wrap, joins=False)


def all_resume_what_one_saved(kv, wrap):
    serial = checks.seeded(checks.mlp)
    serial_optimizer = checks.sgd(serial)
    for step in [*range(3)] * 2:
        checks.plain_step(serial, serial_optimizer, *checks.together(range(2), step))
    model, optimizer = wrap(kv)
    for directory in "../True", "../False":
        optimizer.restore(directory)
        train(kv, model, optimizer, range(3))
        optimizer.join()
        checks.assert_close(model.state_dict(), serial.state_dict())


def sums_before_the_join(kv, wrap):
    _, optimizer = trained(kv, wrap, 3, 6)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pskv.torch.all_sum(kv, 1)
        optimizer.join()
        pskv.torch.all_sum(kv, 1)
    assert ["at different steps" in str(each.message) for each in caught] == [True] * kv.rank


def saves_and_writes(kv, wrap):
    model, _ = stops(kv, wrap)
    kv.rank or torch.save(model.state_dict(), "model.pt")


def saves_and_evaluates(kv, wrap):
    evaluate(stops(kv, wrap)[0])


def saves_closes_and_writes(kv, wrap):
    with kv:
        model, _ = stops(kv, wrap)
    torch.save(model, "model.pt")


def restores_and_evaluates(kv, wrap):
    model, optimizer = stops(kv, wrap)
    optimizer.restore("ckpt")
    evaluate(torch.compile(model, backend="eager", fullgraph=True))


def saves_uses_and_trains_on(kv, wrap):
    model, optimizer = stops(kv, wrap)
    best = copy.deepcopy(model)
    evaluate(model)
    train(kv, model, optimizer, range(1))
    optimizer.save("ckpt")
    evaluate(best)


def saves_and_joins(kv, wrap):
    model, optimizer = stops(kv, wrap)
    optimizer.join()
    checks.assert_same_everywhere(kv, model.state_dict())
    assert not any(each._forward_pre_hooks for each in model.modules())


def fork_worker(case, variables, rank):
    if pid := os.fork():
        return pid
    os.chdir(case)
    os.dup2(os.open(f"stderr-{rank}", os.O_WRONLY | os.O_CREAT), 2)
    os.environ.update(variables, DMLC_WORKER_ID=str(rank))
    name, kind, *rest = case.split()
    globals()[name](pskv.create("dist_async" if "async" in rest else "dist_sync"), KINDS[kind])
    sys.exit()


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    checks.sgd(checks.mlp())  # the first optimizer imports much
    gc.freeze()  # or each worker's exit would take seconds
    outcomes = {}
    for case, variables in json.loads(sys.argv[1]).items():
        os.mkdir(case)
        pids = [fork_worker(case, variables, rank) for rank in range(2)]
        statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
        outcomes[case] = statuses, [Path(case, f"stderr-{rank}").read_text() for rank in range(2)]
    print(json.dumps(outcomes))

"""DistributedDataParallel under pskv-launch: alone, on the "pskv" back end, and beside tables."""

import re

import pytest

from frameworks import DOCS, ENV, torch_command
from harness import LONG_JOB_S
from launching import last_line
from test_torch import JOBS

pytestmark = pytest.mark.slow


def launched(cluster, command, workers, flags=()):
    job = cluster.launch(command, workers, 2, ENV, flags)
    job.finish(quiet=False, timeout_s=LONG_JOB_S)
    return job["launcher"].stdout


def assert_checks_pass(output, script, workers, prefix="check_"):
    names = re.findall(rf"^def ({prefix}\w+)", (JOBS / script).read_text(), re.MULTILINE)
    assert names
    for rank in range(workers):
        assert re.findall(rf"\[worker {rank}\] passed (\w+)", output) == names


@pytest.mark.parametrize("backend", ["gloo", "pskv"])
def test_a_plain_script_equals_one_process(cluster, backend):
    output = launched(cluster, torch_command(JOBS / "plain_ddp.py", backend), 3)
    assert sorted(re.findall(r"rank (\d) equals one process", output)) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("arguments", "workers"),
    [
        (["gloo"], 3),
        (["pskv"], 3),
        pytest.param(["pskv", "cuda"], 2, marks=pytest.mark.cuda),
        # NCCL takes one rank for each GPU.
        pytest.param(["nccl", "cuda"], 1, marks=pytest.mark.cuda),
    ],
    ids=["gloo", "pskv", "pskv on a GPU", "nccl"],
)
def test_tables_beside_it(cluster, arguments, workers):
    output = launched(cluster, torch_command(JOBS / "beside_ddp.py", *arguments), workers)
    assert_checks_pass(output, "beside_ddp.py", workers)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_back_end_gives_what_gloo_does(cluster, device):
    output = launched(cluster, torch_command(JOBS / "process_group.py", device), 3)
    assert_checks_pass(output, "process_group.py", 3)


def test_the_example_in_the_manual(cluster):
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS / "frameworks.md").read_text(), re.DOTALL)
    launched(cluster, torch_command("-c", code), 3)


LOSING = """
import os, signal, sys, torch, pskv.torch
backend, how = sys.argv[1:]
kv = pskv.create()
torch.distributed.init_process_group(backend)
bare = torch.nn.Sequential(pskv.torch.Embedding(None, 2, kv, "rows"), torch.nn.Linear(2, 1))
model = torch.nn.parallel.DistributedDataParallel(bare if backend == "gloo" else bare[1])
optimizer = torch.optim.SGD(model.parameters())
if backend == "gloo":
    optimizer = pskv.torch.DistributedOptimizer(optimizer, model, kv)
for step in range(4 if (how, kv.rank) == ("uneven", 1) else 5):
    if (how, kv.rank, step) == ("killed", 1, 4):
        os.kill(os.getpid(), signal.SIGKILL)
    model(torch.tensor([1]) if backend == "gloo" else torch.ones(2)).sum().backward()
    optimizer.step()
    print("took step", step, flush=True)
optimizer.join() if backend == "gloo" else kv.barrier()
"""


@pytest.mark.parametrize("how", ["uneven", "killed"])
@pytest.mark.parametrize(
    ("backend", "cause"),
    [("gloo", "worker 1 has died or run out of batches"), ("pskv", "rank 1 took no part in")],
)
def test_no_step_is_taken_without_a_worker(cluster, backend, cause, how):
    flags = ["--min-workers", 1] if how == "killed" else []
    job = cluster.launch(torch_command("-c", LOSING, backend, how), 2, 1, ENV, flags)
    launcher = job.wait(timeout_s=LONG_JOB_S)["launcher"]
    assert launcher.status != 0
    assert "[worker 0] took step 3" in launcher.stdout and "took step 4" not in launcher.stdout
    assert cause in (last_line(launcher) if how == "uneven" else launcher.stderr)


def test_the_back_end_outside_a_job_names_the_launcher(cluster):
    script = "import torch, pskv.torch; torch.distributed.init_process_group('pskv', '{}', rank={}"
    script = script.format((cluster.folder / "meeting").as_uri(), 0) + ", world_size=2)"
    alone = cluster.alone(torch_command("-c", script), ENV)["worker 0"]
    assert alone.wait() == 1
    assert "start the program with `pskv-launch -n 2`" in alone.stderr

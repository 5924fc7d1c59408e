"""Scripts for torchrun that never import pskv: plain torch.distributed, and the frameworks."""

import json
import signal
import textwrap
from pathlib import Path

import pytest

from engines import start_in
from frameworks import GLOO_EXIT, frameworks_command, torch_command
from harness import LONG_JOB_S, Cluster, Job
from launching import last_line, start_tasks
from rig import NAMES, Rig, rig_fixture, unbuilt_rig_fixture  # noqa: F401

pytestmark = pytest.mark.slow

ENV = {"OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1, "PSKV_JOIN_TIMEOUT": 3, "PYTHONPATH": GLOO_EXIT}
ON_LOOPBACK = {**ENV, "GLOO_SOCKET_IFNAME": "lo"}
EXAMPLES = 24

ALL_REDUCE = """
import datetime, pathlib, torch, torch.distributed as dist
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=200))
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
pathlib.Path(f"total-{dist.get_rank()}").write_text(str(total.item()))
"""
LEAVE = "dist.barrier(); dist.destroy_process_group()"

# Each process starts from its own weights, and outlives the join timeout.
MODEL = f"""
import json, os, time, torch
torch.manual_seed(os.getpid())
time.sleep(4)
seen = []
data = [{{"x": torch.tensor([float(index)])}} for index in range({EXAMPLES})]

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def forward(self, x):
        seen.extend(x.flatten().int().tolist())
        return {{"loss": (self.layer(x / {EXAMPLES}) - 1).square().mean()}}

def report(is_main):
    weights = [each.item() for each in model.parameters()]
    with open(f"report-{{os.getpid()}}", "w") as file:
        json.dump({{"main": is_main, "seen": seen, "weights": weights, "first": first}}, file)

model = Model()
first = [each.item() for each in model.parameters()]
"""
SCRIPTS = {
    "Accelerate": """
        from accelerate import Accelerator
        accelerator = Accelerator()
        loader = torch.utils.data.DataLoader(data, batch_size=2, shuffle=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        wrapped, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(wrapped(**batch)["loss"])
            optimizer.step()
        report(accelerator.is_main_process)
        accelerator.end_training()
    """,
    "Trainer": """
        from transformers import Trainer, TrainingArguments
        arguments = TrainingArguments("out", per_device_train_batch_size=2, num_train_epochs=1)
        trainer = Trainer(model, arguments, train_dataset=data)
        trainer.train()
        report(trainer.is_world_process_zero())
        trainer.accelerator.end_training()
    """,
    "Lightning": """
        import lightning

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = model

            def training_step(self, batch):
                return self.model(**batch)["loss"]

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        trainer = lightning.Trainer(max_epochs=1)
        trainer.fit(Module(), torch.utils.data.DataLoader(data, batch_size=2, shuffle=True))
        report(trainer.is_global_zero)
    """,
    "Fabric": """
        import lightning
        fabric = lightning.Fabric()
        fabric.launch()
        wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for batch in fabric.setup_dataloaders(torch.utils.data.DataLoader(data, batch_size=2)):
            optimizer.zero_grad()
            fabric.backward(wrapped(**batch)["loss"])
            optimizer.step()
        report(fabric.is_global_zero)
    """,
}


def training(folder: Path, framework: str) -> list[object]:
    script = folder / "train.py"
    script.write_text(MODEL + textwrap.dedent(SCRIPTS[framework]))
    return frameworks_command(script)


def assert_trains_one_model(job: Job) -> None:
    job.finish(quiet=False, timeout_s=LONG_JOB_S)
    found = [json.loads(path.read_text()) for path in job.folder.glob("report-*")]
    assert len(found) == len(job.workers)
    assert sum(each["main"] for each in found) == 1
    assert sorted(index for each in found for index in each["seen"]) == list(range(EXAMPLES))
    assert all(each["weights"] == found[0]["weights"] != each["first"] for each in found)


@pytest.mark.parametrize("framework", SCRIPTS)
def test_an_unmodified_script_trains_one_model(cluster: Cluster, framework: str) -> None:
    assert_trains_one_model(cluster.launch(training(cluster.folder, framework), env=ON_LOOPBACK))


@pytest.mark.parametrize("framework", ["Accelerate", "Lightning", "Fabric"])
def test_also_where_hosts_take_the_ranks_in_turn_and_one_has_a_gpu_that_pytorch_cannot_use(
    rig: Rig, framework: str
) -> None:
    rig["alpha"].shell("mount -t tmpfs tmpfs /proc/driver; mkdir /proc/driver/nvidia")
    assert_trains_one_model(start_in("ssh", rig, training(rig.folder, framework), 4, ENV))


@pytest.mark.parametrize("way", ["ssh", "srun"])
def test_gloo_reduces_across_hosts_whose_own_names_are_loopback(unbuilt_rig: Rig, way: str) -> None:
    rig = unbuilt_rig.build(dead_end=way == "ssh")
    for name in NAMES:
        rig.name_hosts(rig[name], own_address="127.0.1.1")
    job = start_in(way, rig, torch_command("-c", ALL_REDUCE + LEAVE), 2)
    job.finish(quiet=False, timeout_s=LONG_JOB_S)
    assert [path.read_text() for path in job.folder.glob("total-*")] == ["3", "3"]


def test_a_worker_may_run_torchrun(cluster: Cluster) -> None:
    torchrun = torch_command("-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python")
    torchrun += [f"--master-port={cluster.reserve_port()}"]
    job = cluster.launch([*torchrun, *torch_command("-c", ALL_REDUCE + LEAVE)], 1, env=ON_LOOPBACK)
    job.finish(quiet=False, timeout_s=LONG_JOB_S)
    assert [path.read_text() for path in job.folder.glob("total-*")] == ["3", "3"]


@pytest.mark.parametrize("as_tasks", [False, True])
def test_the_death_of_a_worker_ends_the_job_and_is_named(cluster: Cluster, as_tasks: bool) -> None:
    dies = "import os\nif dist.get_rank() == 1: os.kill(os.getpid(), 9)\ndist.barrier()"
    command = torch_command("-c", ALL_REDUCE + dies)
    if as_tasks:
        job = start_tasks(cluster, command, [0, 1], {**ON_LOOPBACK, "PSKV_JOIN_TIMEOUT": 60})
    else:
        job = cluster.launch(command, env=ON_LOOPBACK, flags=["--max-restarts", 3])
    job.wait(timeout_s=LONG_JOB_S)
    assert all(job.statuses.values())
    launcher = job["task 1" if as_tasks else "launcher"]
    assert launcher.status == 128 + signal.SIGKILL
    assert last_line(launcher).startswith("pskv-launch: worker 1 on ")
    assert cluster.running() == {}

"""The adapters for Hugging Face's Trainer and for Lightning."""

import hashlib
import json
import os
import re
import shutil

import pytest

from frameworks import DOCS, ENV, frameworks_command
from harness import LONG_JOB_S
from test_ddp import assert_checks_pass, launched
from test_torch import JOBS, last

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def digests(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


@pytest.mark.parametrize("script", ["with_transformers.py", "with_lightning.py"])
def test_whole_runs_resumed_ones_and_killed_workers(cluster, tmp_path, script):
    folder = tmp_path / "runs"
    folder.mkdir()
    for phase, backend in [("whole", "gloo"), ("resumed", "pskv")]:
        output = launched(cluster, frameworks_command(JOBS / script, phase, folder, backend), 2)
        assert_checks_pass(output, script, 2, f"check_{phase}_")

    for kind, rank, flags in [("table", 1, []), ("local", 0, ["--min-workers", 1])]:
        saved = digests(folder / f"{kind}-final")
        command = frameworks_command(JOBS / script, f"killed-{rank}", folder, kind)
        job = cluster.launch(command, 2, 2, ENV, ["--max-restarts", 2, *flags])
        launcher = job.wait(timeout_s=LONG_JOB_S)["launcher"]
        assert re.search(rf"restart 1 of 2.*worker {rank} .* killed by SIGKILL", launcher.stderr)
        assert "was restarted, and a process group cannot take it back" in launcher.stderr
        assert launcher.status != 0
        assert saved and digests(folder / f"{kind}-final") == saved


def test_the_lightning_example_learns_and_resumes_on_other_workers(cluster, tmp_path):
    example = frameworks_command(
        DOCS / "examples/lightning_clicks.py", "--folder", tmp_path / "run"
    )
    alone = cluster.alone([*example, "--epochs", 2], {**ENV, "MASTER_PORT": cluster.reserve_port()})
    assert alone["worker 0"].wait(LONG_JOB_S) == 0
    assert last("accuracy", alone["worker 0"].stdout) > 0.95
    output = launched(cluster, [*example, "--epochs", 3], 2)
    assert {*re.findall(r"Epoch (\d)", output)} == {"2"}
    assert last("accuracy", output) > 0.95


@pytest.mark.parametrize(
    "options",
    [["--lora", "--learning_rate", 3e-3], ["--optim", "adafactor", "--learning_rate", 1e-4]],
    ids=["LoRA", "all weights"],
)
def test_distilgpt2_fine_tunes_saves_and_resumes(cluster, tmp_path, options):
    text = tmp_path / "lines.txt"
    text.write_text(
        "".join(f"Server {n % 3} holds the rows of worker {n % 2}.\n" for n in range(33))
    )

    def run(name, *more):
        command = frameworks_command(JOBS / "language_model.py", DOCS / "examples/fine_tune.py")
        command += ["--model", os.environ["TEST_LANGUAGE_MODEL"], "--text", text, *options, *more]
        command += ["--output_dir", tmp_path / name, "--max_steps", 4, "--logging_steps", 1]
        command += ["--per_device_train_batch_size", 2, "--local_steps", 2]
        output = launched(cluster, command, 2, ["--env", "PSKV_TRANSPORT=tcp"])
        (weights,) = (tmp_path / name).glob("*.safetensors")
        return json.loads(re.search(r"result (.*)", output)[1]), weights.read_bytes()

    try:
        whole, weights = run("whole", "--save_steps", 3)
        print(whole)
        assert whole["losses"][-1] < whole["losses"][0] - 0.3
        # A round sends what is trained, once, and the steps between send next to nothing.
        assert [round(sent / whole["trained"], 1) for sent in whole["sent"]] == [0, 1, 0, 1]
        checkpoint = tmp_path / "whole/checkpoint-3"
        size = sum(path.stat().st_size for path in (checkpoint / "pskv").rglob("*"))
        assert size < 10 * whole["trained"]

        resumed = run("resumed", "--resume_from_checkpoint", checkpoint, "--save_strategy", "no")
        assert len(resumed[0]["sent"]) == 1
        assert hashlib.sha256(resumed[1]).digest() == hashlib.sha256(weights).digest()
    finally:
        for name in ("whole", "resumed"):
            shutil.rmtree(tmp_path / name, ignore_errors=True)

"""`pskv-worker train` with --checkpoint and --resume, killed and stopped."""

import os
import re
import signal
import subprocess

import numpy as np
import pytest

from checkpoints import build_file_faults, in_own_mounts, output
from harness import PATIENCE_S, signal_each, wait_until
from training import refusal, train

STOPPED = 128 + signal.SIGTERM


@pytest.fixture
def dense(tmp_path):
    """Three workers take 5, 4 and 4 steps in an epoch."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(97, 4))
    np.savetxt(tmp_path / "dense.csv", np.c_[x[:, 0] * x[:, 1] > 0, x], "%.4g", ",")
    return ["--data", tmp_path / "dense.csv", "--hidden", 8, "--batch-size", 8, "--warmup", 7]


@pytest.fixture
def sparse(tmp_path):
    """Rows grow longer, so shards of equal bytes are very uneven."""
    rng = np.random.default_rng(0)
    with (tmp_path / "sparse.libsvm").open("w") as file:
        for row in range(150):
            ids = np.sort(rng.choice(60, 1 + row // 8, replace=False))
            print(ids[0] % 2, *(f"{i}:1" for i in ids), file=file)
    data = ["--data", file.name, "--test", file.name, "--predictions", tmp_path / "predictions"]
    rule = ["--optimizer", "adam", "--schedule", "cosine"]
    return ["--model", "fm", *data, "--batch-size", 8, *rule]


def start(cluster, words, launch=False, **job):
    command = ["pskv-worker", "train", *words]
    return (cluster.launch if launch else cluster.start)(command, **{"workers": 3, **job})


def wait_for_a_checkpoint(directory):
    wait_until(lambda: any(directory.glob("checkpoint-*")), "a checkpoint")


def results(text, tmp_path):
    """The last epoch's loss and all that follows, and the predictions."""
    path = tmp_path / "predictions"
    figures = re.search(r"(?s)epoch (\d+)/\1 .*", text)[0]
    return re.sub(r"[\d.]+ s .*", "", figures), path.exists() and path.read_bytes()


@pytest.mark.sanitize
@pytest.mark.parametrize("model", ["dense", "sparse"])
@pytest.mark.parametrize("order", [[], ["--no-shuffle"]])
def test_resuming_from_any_step_gives_the_same_bits(cluster, tmp_path, request, model, order):
    flags = [*request.getfixturevalue(model), *order, "--epochs", 2]
    expected = results(train(cluster, *flags, workers=3), tmp_path)
    ckpt = tmp_path / "ckpt"
    flags += ["--checkpoint", ckpt, "--resume", "--checkpoint-every", 1]
    text = train(cluster, *flags, workers=3, servers=2)
    assert f"{ckpt} has no checkpoint yet" in text
    assert results(text, tmp_path) == expected
    # The two before the last are from where some workers have finished their shards.
    last, *older = sorted(ckpt.iterdir(), reverse=True)
    assert len(older) == 2
    steps = int(last.name[-8:])
    for servers, checkpoint in enumerate(older, start=1):
        alone = tmp_path / f"alone{servers}"
        alone.mkdir()
        checkpoint.rename(alone / checkpoint.name)
        again = [*flags, "--checkpoint", alone, "--checkpoint-every", 1000]
        text = train(cluster, *again, workers=3, servers=2 * servers - 1)
        assert f"resumed after step {steps - servers}, in epoch 2\n" in text
        assert results(text, tmp_path) == expected

    text = train(cluster, *flags, workers=2)
    assert f"resumed after step {steps}, before epoch 3\n" in text
    assert text.endswith(expected[0].split("\n", 1)[1])


@pytest.mark.parametrize("model", ["dense", "sparse"])
def test_a_job_that_is_killed_stopped_and_resumed(cluster, tmp_path, request, model):
    """Each signal comes wherever the run happens to be."""
    plain = [*request.getfixturevalue(model), "--schedule", "constant"]
    ckpt = tmp_path / "ckpt"
    flags = [*endless(plain, ckpt), "--resume"]

    job = start(cluster, [*flags, "--checkpoint-every", 3], servers=2)
    wait_for_a_checkpoint(ckpt)
    job.signal("server 1", signal.SIGKILL)
    assert job.wait().statuses["worker 0"] == 1

    job = start(cluster, flags, servers=3)
    wait_until(lambda: "examples/s" in job["worker 0"].stdout, "an epoch")
    job.signal("worker 1", signal.SIGTERM)
    statuses = job.wait().statuses
    assert statuses == {name: STOPPED if name in job.workers else 0 for name in statuses}
    [place] = {job[name].stderr for name in job.workers}
    step, epoch = map(int, re.search(r"SIGTERM after step (\d+), \w+ epoch (\d+)", place).groups())
    assert set(re.findall(rb"version (\d+)", output(cluster, "inspect", ckpt))) == {b"%d" % step}

    expected = results(train(cluster, *plain, "--epochs", epoch + 1, workers=3), tmp_path)
    text = train(cluster, *flags, "--epochs", epoch + 1, workers=3)
    assert f"resumed after step {step}, " in text
    assert results(text, tmp_path) == expected


def endless(flags, ckpt):
    return [*flags, "--epochs", 10**8, "--checkpoint", ckpt, "--checkpoint-every", 10**9]


@pytest.mark.parametrize(
    ("target", "number", "store"),
    [
        ("launcher", signal.SIGTERM, []),
        ("launcher", signal.SIGINT, ["--staleness", 2]),
        ("all", signal.SIGTERM, ["--kv-store", "dist_async"]),
    ],
)
def test_a_signal_under_the_launcher(cluster, tmp_path, dense, target, number, store):
    flags = endless([*dense, *store], tmp_path / "ckpt")
    job = start(cluster, flags, launch=True, servers=2, flags=["--stop-timeout", 80])
    wait_until(lambda: "examples/s" in job["launcher"].stdout, "an epoch")
    # The launcher is the last to hear, which is the hard order.
    pids = sorted(cluster.running(), reverse=True) if target == "all" else [job.pid(target)]
    signal_each(pids, number)
    assert job["launcher"].wait() == 128 + number
    assert job.stderr.count(f"stopped by {number.name} after step") == 3
    assert job.stderr.endswith(f"pskv-launch: stopped by {number.name}\n")
    assert cluster.running() == {}
    output(cluster, "verify", tmp_path / "ckpt")


def test_sigterm_to_every_process_of_every_task(cluster, tmp_path, dense):
    """As under srun, where each task has its own launcher, and one's server serves all."""
    flags = endless(dense, tmp_path / "ckpt")
    job = cluster.prepare(["pskv-worker", "train", *flags], workers=3, servers=3)
    for rank in range(3):
        command = ["pskv-launch", "--launcher", "env", *job.worker_command]
        job.spawn(f"task {rank}", command, {"JOB_COMPLETION_INDEX": rank})
    wait_until(lambda: "examples/s" in job["task 0"].stdout, "an epoch")
    signal_each(cluster.running(), signal.SIGTERM)
    assert set(job.wait().statuses.values()) == {STOPPED}
    assert job.stderr.count("stopped by SIGTERM after step") == 3
    assert "error" not in job.stderr
    output(cluster, "verify", tmp_path / "ckpt")


@pytest.mark.parametrize("victim", ["server 0", "scheduler"])
def test_sigterm_to_a_service_alone_ends_the_job_after_the_stop_timeout(cluster, dense, victim):
    job = start(cluster, [*dense, "--epochs", 10**8], workers=1, env={"PSKV_STOP_TIMEOUT": 0.3})
    wait_until(lambda: "examples/s" in job["worker 0"].stdout, "an epoch")
    job.signal(victim, signal.SIGTERM)
    assert set(job.wait().statuses.values()) == {1}
    assert "serving until the workers end, for at most 0.3 s" in job[victim].stderr
    assert re.search(f"{victim} on .* was stopped by a signal", job["worker 0"].stderr)


@pytest.mark.parametrize("model", ["dense", "sparse"])
def test_the_middle_of_an_epoch_needs_the_same_shards(cluster, tmp_path, request, model):
    ckpt = tmp_path / "ckpt"
    flags = [*request.getfixturevalue(model), "--no-shuffle", "--epochs", 2, "--checkpoint", ckpt]
    train(cluster, *flags, "--checkpoint-every", 1)
    assert f"{ckpt} already has a checkpoint: add --resume" in refusal(cluster, *flags)
    max(ckpt.iterdir()).rename(tmp_path / "aside")
    flags.append("--resume")

    job = start(cluster, flags, workers=2).wait()
    assert "only with --restart-epoch" in job["worker 1"].stderr
    assert "epoch 2: it had a worker count of 1, not 2" in job["worker 1"].stderr
    assert "it had --num-parts 1, not 2" in refusal(cluster, *flags, "--num-parts", 2)
    assert "it had --batch-size 8, not 9" in refusal(cluster, *flags, "--batch-size", 9)
    other = ["--hidden", 9] if model == "dense" else ["--factors", 9]
    assert " in the job, but " in refusal(cluster, *flags, *other)
    data = flags[flags.index("--data") + 1]
    with open(data, "r+b") as file:
        flipped = bytes([file.read(1)[0] ^ 1])
        os.pwrite(file.fileno(), flipped, 0)
    assert re.search("it had other data|the files have changed", refusal(cluster, *flags))

    # The schedule must begin epoch 2 of 2 at its middle, so its last rate is above 0, and small.
    text = train(cluster, *flags, "--restart-epoch", "--lr", 1, "--warmup", 0, workers=2)
    assert re.search(r"resumed after step \d+, before epoch 2\nepoch 2/2 ", text)
    [lr] = set(re.findall(rb"lr=([\d.e-]+)", output(cluster, "inspect", ckpt)))
    assert 0.002 < float(lr) < 0.02


def start_with_faults(cluster, tmp_path, flags, **faults):
    """The faults are on the server's files in the directory "ckpt"."""
    faults.update(FAULT_FOLDER=tmp_path / "ckpt", FAULT_LOG=tmp_path / "calls")
    faults.update(FAULT_NAME="part-0", LD_PRELOAD=build_file_faults(tmp_path))
    job = cluster.prepare(["pskv-worker", "train", *flags], workers=2, servers=1)
    for name in "scheduler", *job.servers, *job.workers:
        job.start(name, faults if name in job.servers else None)
    return job


def epochs_done(job):
    return job["worker 0"].stdout.count("examples/s")


def test_training_goes_on_during_a_save_and_a_stop_waits_for_it(cluster, tmp_path, dense):
    ckpt, hold = tmp_path / "ckpt", tmp_path / "hold"
    hold.touch()
    flags = [*endless(dense, ckpt), "--checkpoint-every", 70]  # ten epochs
    job = start_with_faults(cluster, tmp_path, flags, FAULT="hold", FAULT_AT=hold)
    wait_until(lambda: epochs_done(job) == 20, "the epochs up to the second save")
    job.signal("worker 1", signal.SIGTERM)
    assert not any(ckpt.glob("checkpoint-*"))
    assert "saved" not in job.stderr
    hold.unlink()
    assert [job.wait().statuses[name] for name in job.workers] == [STOPPED] * 2
    step = re.search(r"stopped by SIGTERM after step (\d+), .* and saved", job.stderr)[1]
    assert f"version {step}," in output(cluster, "inspect", ckpt).decode()


@pytest.mark.parametrize("epochs", [1, 10**8], ids=["the last", "in the background"])
def test_a_save_that_fails_ends_the_run(cluster, tmp_path, dense, epochs):
    flags = [*endless(dense, tmp_path / "ckpt"), "--checkpoint-every", 70, "--epochs", epochs]
    job = start_with_faults(cluster, tmp_path, flags, FAULT="full", FAULT_AT=2).wait()
    for name in job.workers:
        assert job[name].status == 1
        assert re.search(r"part-0.safetensors: No space left on device", job[name].stderr)
    assert "accuracy" not in job["worker 0"].stdout.rpartition("examples/s")[2]
    assert not any((tmp_path / "ckpt").glob("checkpoint-*"))


def test_a_directory_that_cannot_be_made_gives_the_systems_reason(tmp_path, dense):
    disk = tmp_path / "disk"
    words = ["pskv-worker", "train", *map(str, dense), "--checkpoint", disk / "ckpt"]
    command = in_own_mounts(disk, words, size="1m,nr_inodes=1")
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert f"cannot create {disk}/ckpt: No space left on device" in done.stderr


def test_mistakes_show_before_training(cluster, tmp_path, dense):
    assert "--resume needs --checkpoint" in refusal(cluster, *dense, "--resume")
    assert "Not a directory" in refusal(cluster, *dense, "--checkpoint", tmp_path / "dense.csv/x")
    assert "cannot write in /proc" in refusal(cluster, *dense, "--checkpoint", "/proc")

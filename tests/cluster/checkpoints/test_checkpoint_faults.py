"""Saves that are killed or run out of space, and checkpoints that are damaged afterwards."""

import hashlib
import itertools
import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import pskv
from checkpoints import build_file_faults, in_own_mounts, output, refusal

SIZE = 400_000  # of float64: a part takes several writes


def declare(kv):
    kv.init("w", np.zeros(SIZE), optimizer=pskv.Add())
    kv.init_table("t", 2, init="zeros", optimizer=pskv.Add())


def step_and_save(kv, directory, keep=1):
    kv.push("w", np.full(SIZE, 1 / kv.num_workers))
    kv.push_rows("t", [5], np.full((1, 2), 1 / kv.num_workers, np.float32))
    kv.save(directory, state=bytes([kv.version("w")]), keep=keep)


def saved_step(directory):
    """Which step the newest checkpoint is of, in all its parts."""
    with pskv.create("local") as kv:
        [step] = {state[0] for state in kv.restore(directory)}
        assert {*np.unique(kv.pull("w")), *kv.pull_rows("t", [5])[0], kv.version("t")} == {step}
    return step


def names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture
def first(tmp_path):
    """A directory with the checkpoint of step 1."""
    with pskv.create("local") as kv:
        declare(kv)
        step_and_save(kv, tmp_path / "first")
    return tmp_path / "first"


@pytest.fixture
def file_faults(tmp_path):
    return build_file_faults(tmp_path)


def save_step_2(kv, directory):
    """Returns the failure of the save, after which the job must still work."""
    kv.restore(directory)
    try:
        step_and_save(kv, directory)
    except pskv.Error as error:
        assert kv.pushpull("w", np.zeros(SIZE))[0] == 2
        return str(error)
    return None


def check_after_fault(directory, calls, at, kind, failure=None):
    """`calls` are those that were made, of which number `at` met the fault."""
    final = next((i for i, call in enumerate(calls, 1) if call[1].endswith("00000002")), None)
    if kind == "kill":
        assert saved_step(directory) == (2 if final and at > final else 1)
    elif failure:
        assert re.search(rf"cannot \w+( in)? {directory}\S*: No space left on device$", failure)
        assert (saved_step(directory), names(directory)) == (1, ["checkpoint-00000001"])
    else:
        assert saved_step(directory) == 2
    for older in directory.glob("checkpoint-*"):
        saved_step(older)


def read_calls(log):
    return [line.split() for line in log.read_text().splitlines()]


@pytest.mark.parametrize("kind", ["kill", "full"])
def test_a_fault_at_any_call_of_a_save_leaves_a_whole_checkpoint(cluster, first, file_faults, kind):
    def try_every_call(_):
        outcomes = []
        for at in itertools.count(1):
            directory, log = first.parent / f"at{at}", first.parent / f"log{at}"
            shutil.copytree(first, directory, copy_function=os.link)
            if (child := os.fork()) == 0:
                os.environ.update(FAULT_FOLDER=str(directory), FAULT_LOG=str(log), FAULT_AT=str(at))
                with pskv.create("local") as kv:
                    log.with_suffix(".failure").write_text(save_step_2(kv, directory) or "")
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            calls = read_calls(log)
            if len(calls) < at:
                return calls, outcomes
            assert status == (-signal.SIGKILL if kind == "kill" else 0)
            failure = kind == "full" and log.with_suffix(".failure").read_text()
            check_after_fault(directory, calls, at, kind, failure)
            outcomes.append(saved_step(directory))
            with pskv.create("local") as kv:
                kv.restore(directory)
                step_and_save(kv, directory)
            assert len(names(directory)) == 1, "the next save clears up"
            shutil.rmtree(directory)

    env = {"LD_PRELOAD": file_faults, "FAULT": kind, "PSKV_LOG": "error"}
    [(calls, outcomes)] = cluster.alone(try_every_call, env=env).finish()
    assert outcomes.count(1) > 15
    assert outcomes.count(2) > 3

    # After a power cut, a checkpoint that has its name must have all its bytes.
    final = next(i for i, (call, _) in enumerate(calls) if call == "rename")
    in_draft = [(call, path) for call, path in calls[:final] if ".pskv-draft-" in path]
    last_calls = {Path(path).name: call for call, path in in_draft if call != "mkdir"}
    assert len(last_calls) == 6
    assert set(last_calls.values()) == {"fsync"}
    assert calls[final + 1] == ["fsync", str(Path(calls[final][1]).parent)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["kill", "full"])
def test_a_fault_at_any_call_of_any_node(cluster, first, file_faults, kind):
    struck = set()
    for at in itertools.count(1):
        directory, log = first.parent / f"at{at}", first.parent / f"log{at}"
        shutil.copytree(first, directory, copy_function=os.link)
        env = {"FAULT_FOLDER": directory, "FAULT_LOG": log, "FAULT_AT": at, "FAULT": kind}
        job = cluster.start(
            lambda kv, to=directory: save_step_2(kv, to),
            servers=2,
            env={"LD_PRELOAD": file_faults, **env},
        ).wait()
        if len(calls := read_calls(log)) < at:
            break
        if kind == "kill":
            struck |= {name for name, status in job.statuses.items() if status == -signal.SIGKILL}
            check_after_fault(directory, calls, at, kind)
            continue
        failures = job.finish()
        assert bool(failures[0]) == bool(failures[1])
        struck |= set(re.findall(r"(?:server|worker) \d", failures[0] or ""))
        check_after_fault(directory, calls, at, kind, failures[1])
    assert struck == {"server 0", "server 1", "worker 0"}


def test_a_disk_that_really_fills_up(cluster, tmp_path):
    disk = tmp_path / "disk"

    def worker(kv):
        declare(kv)
        step_and_save(kv, disk)
        with pytest.raises(pskv.Error, match=r"part-0\.safetensors: No space left on device"):
            step_and_save(kv, disk)
        kv.close()
        return saved_step(disk), names(disk)

    job = cluster.prepare(worker, workers=1)
    job.env = {"PSKV_LOG": "error"}
    job.spawn("worker 0", in_own_mounts(disk, job.worker_command, size="5m"))
    assert job.finish() == [(1, ["checkpoint-00000001"])]


@pytest.fixture
def small(cluster, tmp_path):
    """The second checkpoint of a directory, with the 16 parts of two servers."""

    def worker(kv):
        kv.init(["a", "b"], [np.arange(4.0), np.ones(3)], optimizer=pskv.Adam())
        kv.push("a", np.ones(4))
        kv.save(tmp_path / "ckpt")
        kv.save(tmp_path / "ckpt", state=b"place")

    cluster.run(worker, workers=1, servers=2)
    return tmp_path / "ckpt" / "checkpoint-00000002"


@pytest.mark.sanitize
def test_any_flipped_byte_is_refused_by_file_name_and_changes_nothing(cluster, small):
    assert len(names(small)) == 16 + 3
    with pskv.create("local") as kv:
        kv.init(["a", "b"], [np.full(4, 9.0), np.ones(3)], optimizer=pskv.Adam())
        for path in small.iterdir():
            whole = path.read_bytes()
            damaged = [whole[:-1], whole + b"\n", b""]
            for i, byte in enumerate(whole):
                damaged.append(whole[:i] + bytes([byte ^ 1 << i % 8]) + whole[i + 1 :])
            with path.open("r+b", buffering=0) as file:
                for content in damaged:
                    os.pwrite(file.fileno(), content, 0)
                    file.truncate(len(content))
                    with pytest.raises(pskv.DataError, match=rf"{small}/.*{path.name}|{path}"):
                        kv.restore(small.parent, missing_ok=True)
            assert path.name in refusal(cluster, "verify", small)
            assert path.name in refusal(cluster, "export", small, "-")
            path.write_bytes(whole)
        assert list(kv.pull("a")) == [9] * 4
        assert kv.restore(small.parent) == [b"place"]


@pytest.mark.sanitize
def test_a_missing_file_is_refused_by_name_in_every_worker(cluster, small):
    def worker(kv):
        for name in ["manifest.json", "manifest.json.sha256", "part-1.safetensors"]:
            if kv.rank == 0:
                (small / name).rename(small / "aside")
            with pytest.raises(pskv.DataError, match=rf"{small / name} is missing.*00000001$"):
                kv.restore(small.parent, missing_ok=True)
            if kv.rank == 0:
                (small / "aside").rename(small / name)
        return kv.restore(small.with_name("checkpoint-00000001"))

    assert cluster.run(worker) == [[b""]] * 2
    (small / "workers.safetensors").unlink()
    assert f"{small}/workers.safetensors is missing" in refusal(cluster, "inspect", small)
    os.mkfifo(small / "workers.safetensors")
    assert "workers.safetensors is not a regular file" in refusal(cluster, "verify", small)


def rewrite_manifest(checkpoint, content):
    (checkpoint / "manifest.json").write_bytes(content)
    line = f"{hashlib.sha256(content).hexdigest()}  manifest.json\n"
    (checkpoint / "manifest.json.sha256").write_text(line)


@pytest.mark.sanitize
def test_a_manifest_that_was_edited_and_given_a_new_checksum(cluster, small):
    original = (small / "manifest.json").read_text()

    def edited(change):
        manifest = json.loads(original)
        change(manifest)
        rewrite_manifest(small, json.dumps(manifest).encode())
        return small

    for change, message in [
        (lambda m: m.update(format=3), "manifest.json has format 3, and pskv"),
        (lambda m: m.pop("parts"), "not found: parts"),
        (lambda m: m.update(parts=17), "lacks a file's size"),
        (lambda m: m["keys"].append(m["keys"][0]), 'entry 3 of "keys" is wrong or repeated'),
        (lambda m: m["keys"][0].update(version=-1), 'entry 1 of "keys"'),
        (lambda m: m["keys"][0]["optimizer"].update(lr="n/a"), 'entry 1 of "keys"'),
        (lambda m: m["keys"][0].update(shape=[5]), "do not hold all of key"),
        (lambda m: m["keys"].pop(), "does not fit the manifest"),
        (
            lambda m: m["keys"][1].update(dtype="int64", optimizer={"rule": "none"}),
            '"b#0#value" does not fit the manifest',
        ),
    ]:
        assert message in refusal(cluster, "verify", edited(change))
    with pskv.create("local") as kv, pytest.raises(pskv.DataError, match="use a later pskv"):
        kv.restore(edited(lambda m: m.update(format=3, files=None)))
    output(cluster, "verify", edited(lambda m: m.update(note="fields may be added")))

    rewrite_manifest(small, original.replace("\n", "\r\n").encode())
    output(cluster, "verify", small)
    rewrite_manifest(small, original.encode("utf-16"))
    assert "manifest.json:1: it is not JSON in UTF-8" in refusal(cluster, "verify", small)

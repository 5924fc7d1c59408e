"""The trainer's --output: a sparse model's file, and how any model replaces an older file."""

import os
import resource
import signal
import subprocess

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import pskv
from checkpoints import in_own_mounts, manuals_recipe
from checkpoints import output as checkpoint_output
from clicks import Clicks, libsvm_bytes
from data_files import write
from harness import PATIENCE_S
from training import refusal, table_counts, train


def predict(model, data):
    names = {}
    exec(manuals_recipe("def predict", "sparse-models.md"), names)
    return list(names["predict"](model, data))


def libsvm(count, seed):
    """Ids of all sizes, which repeat within a row; empty rows; missing values."""
    rng = np.random.default_rng(seed)
    lines = []
    for _ in range(count):
        ids = [int(i) * 0x9E3779B97F4A7C15 % 2**64 for i in rng.zipf(1.3, rng.integers(6))]
        values = np.where(rng.random(len(ids)) < 0.05, np.nan, rng.normal(1, 1, len(ids)))
        lines.append(f"{sum(ids) % 2} " + " ".join(f"{i}:{v:.2f}" for i, v in zip(ids, values)))
    return "\n".join(lines)


def csv(count, seed, names, header=None):
    rng = np.random.default_rng(seed)
    user, age = rng.zipf(1.3, count), rng.integers(20, 70, count)
    columns = {
        "user": user,
        "target": rng.choice(["Ås", "NA", "b"], count),
        "age": np.where(rng.random(count) < 0.1, "", age.astype(str)),
        "line": np.arange(count),
        "sold": (user % 2 + age / 50 > 1.4).astype(int),
    }
    rows = [header or names, *zip(*(columns[name] for name in names))]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def check_recipe(cluster, tmp_path, *flags, test):
    model, predictions = tmp_path / "model", tmp_path / "predictions"
    flags = [*flags, "--test", test, "--output", model, "--predictions", predictions]
    train(cluster, *flags, "--epochs", 2, "--lr", 0.3, "--batch-size", 20, workers=2, servers=2)
    expected = np.loadtxt(predictions)
    assert expected.std() > 0.1
    assert_allclose(predict(model, test), expected, atol=2e-6)


@pytest.mark.parametrize(
    "flags",
    [
        ["--model", "logistic", "--dtype", "float16", "--kv-store", "dist_async"],
        ["--model", "fm"],
        ["--model", "fm", "--factors", 2, "--dtype", "bfloat16", "--min-count", 3, "--ttl", 9],
    ],
    ids=lambda flags: " ".join(map(str, flags)),
)
def test_the_manuals_recipe_predicts_libsvm_as_the_trainer_does(cluster, tmp_path, flags):
    data = write(tmp_path / "a.svm", libsvm(1000, 1))
    test = write(tmp_path / "b.svm", libsvm(300, 2))
    check_recipe(cluster, tmp_path, *flags, "--data", data, test=test)


@pytest.mark.sanitize
@pytest.mark.parametrize("header", ["names", "none", "repeated", "latin-1"])
def test_the_manuals_recipe_predicts_csv_as_the_trainer_does(cluster, tmp_path, header):
    names = ["line", "user", "age", "target", "sold"]
    first_line = {"repeated": ["a", "b", "c", "b", "d"], "latin-1": ["a", "b", "å", "c", "d"]}

    def file(name, seed, columns):
        text = csv(600, seed, columns, first_line.get(header))
        text = text.partition("\n")[2] if header == "none" else text
        return write(tmp_path / name, text.encode("latin-1" if header == "latin-1" else "utf-8"))

    flags = ["--model", "fm", "--data", file("a.csv", 1, names), "--label-column", 4]
    flags += ["--columns", "3,1,2", "--numeric-columns", 2]
    test = file("b.csv", 2, ["age", "target", "user"] if header == "names" else names)
    check_recipe(cluster, tmp_path, *flags, test=test)


@pytest.mark.parametrize(
    "flags",
    [
        [],
        pytest.param(
            ["--dtype", "float16", "--min-count", 2, "--ttl", 8], marks=pytest.mark.sanitize
        ),
    ],
    ids=["plain", "with options"],
)
def test_the_file_is_the_export_on_any_number_of_servers(cluster, tmp_path, flags):
    ids, labels, _ = Clicks([(10, 1), (6000, 1)]).draw(12_000, 1)
    data = write(tmp_path / "a.svm", libsvm_bytes(ids, labels))
    flags = [*flags, "--model", "fm", "--factors", 300, "--data", data, "--epochs", 1]
    files = []
    for servers in 1, 2, 3:
        ckpt, model = tmp_path / f"ckpt{servers}", tmp_path / "model"
        more = ["--batch-size", 500, "--output", model, "--checkpoint", ckpt]
        output = train(cluster, *flags, *more, workers=2, servers=servers)
        files += [model.read_bytes(), checkpoint_output(cluster, "export", ckpt, "-")]
    assert len(set(files)) == 1
    assert len(files[0]) > 2**20, "the rows take several requests"
    written = safetensors.numpy.load(files[0])["features.ids"]
    with pskv.attach(checkpoint=model) as one, pskv.attach(checkpoint=ckpt) as other:
        some = [*written[:5].tolist(), 2**50]
        assert_array_equal(one.pull_rows("features", some), other.pull_rows("features", some))
    assert len(written) == table_counts(output)[0]
    if "--ttl" not in flags:
        assert_array_equal(written, np.unique(ids))


@pytest.fixture
def table(tmp_path):
    return write(tmp_path / "a.csv", csv(400, 1, ["sold", "line"], ["label", "line"]))


@pytest.mark.parametrize("model", ["mlp", "fm"])
def test_an_older_file_is_replaced_only_by_a_whole_one(cluster, tmp_path, table, model):
    folder = tmp_path / "out"
    older = write(folder / "model", "older")
    (tmp_path / "link").symlink_to(older)
    flags = ["--model", model, "--data", table, "--epochs", 1, "--output", tmp_path / "link"]

    def run(before):
        command = ["pskv-worker", "train", "--kv-store", "local", *map(str, flags)]
        options = {"capture_output": True, "text": True, "timeout": PATIENCE_S}
        return subprocess.run(command, env=cluster.environment({}), preexec_fn=before, **options)

    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    done = run(limit_files)
    assert done.returncode == 1
    assert f"cannot write {tmp_path}/link: File too large" in done.stderr
    assert (os.listdir(folder), older.read_text()) == (["model"], "older")

    def leave_a_draft():
        (folder / f"model.{os.getpid()}.partial").write_text("of a killed process with this pid")

    assert run(leave_a_draft).returncode == 0
    assert "input.mean" in safetensors.numpy.load_file(older)
    assert len(os.listdir(folder)) == 2


def test_a_sparse_model_goes_through_a_pipe(cluster, tmp_path, table):
    flags = ["--model", "fm", "--data", table, "--epochs", 1, "--output"]
    train(cluster, *flags, tmp_path / "file", workers=2)
    os.mkfifo(tmp_path / "pipe")
    job = cluster.start(["pskv-worker", "train", *flags, tmp_path / "pipe"], workers=2)
    assert (tmp_path / "pipe").read_bytes() == (tmp_path / "file").read_bytes()
    job.finish()


def test_a_file_that_is_mounted_by_itself_is_written_in_place(cluster, tmp_path, table):
    outside, disk = write(tmp_path / "model", ""), tmp_path / "disk"
    script = 'touch "$1" && mount --bind "$0" "$1" && exec pskv-worker train --output "$@"'
    words = ["sh", "-c", script, outside, disk / "model", "--data", table, "--kv-store", "local"]
    cluster.alone(in_own_mounts(disk, [*words, "--epochs", 1])).finish(quiet=False)
    assert "fc1.weight" in safetensors.numpy.load_file(outside)


def test_mistakes_show_before_training(cluster, tmp_path, table):
    for flags, message in [
        ([tmp_path / "no/model"], "cannot write"),
        ([tmp_path], "Is a directory"),
        ([tmp_path / ("m" * 250)], "needs a draft in the same directory"),
        ([table], "is this run's data"),
        ([tmp_path / "m", "--test", table, "--predictions", tmp_path / "m"], "another file than"),
    ]:
        endless = ["--model", "fm", "--data", table, "--epochs", 10**9]
        assert message in refusal(cluster, *endless, "--output", *flags)

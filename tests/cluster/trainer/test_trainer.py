"""`pskv-worker train` against serial training in NumPy, and on real data."""

import json
import os
import pty
import re
import subprocess

import numpy as np
import pytest

from data_files import FASHION_MNIST, idx_bytes, public_sample, write
from harness import LONG_JOB_S
from training import refusal, train


def blobs(count, seed):
    """Three classes of 12 features, which overlap a little."""
    centres = np.random.default_rng(0).uniform(70, 180, (3, 12))
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=count).astype(np.uint8)
    return np.clip(rng.normal(centres[labels], 25), 0, 255).astype(np.uint8), labels


@pytest.fixture
def images(tmp_path):
    """97 examples: in batches of 8, one of three workers has a fifth batch, of one example."""
    for name, (x, y) in {"train": blobs(97, 1), "t10k": blobs(200, 2)}.items():
        write(tmp_path / f"data/{name}-images-idx3-ubyte.gz", idx_bytes(x.reshape(-1, 3, 4)))
        write(tmp_path / f"data/{name}-labels-idx1-ubyte", idx_bytes(y))
    return tmp_path / "data"


def accuracy(output):
    return float(re.search(r"test accuracy (\d\.\d{4})\nweights checksum \w{16}\n$", output)[1])


def load_model(path):
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    model = {"classes": json.loads(header.pop("__metadata__")["classes"])}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        flat = np.frombuffer(content[start + begin : start + end], "<f4")
        model[name] = flat.reshape(entry["shape"]).astype(np.float64)
    return model


def forward(model, x, depth):
    layers = [x]
    for i in range(1, depth + 1):
        z = layers[-1] @ model[f"fc{i}.weight"].T + model[f"fc{i}.bias"]
        layers.append(np.maximum(z, 0) if i < depth else z)
    return layers


def train_serially(model, x, y, depth, batch, rates):
    """SGD with momentum 0.9, over the examples in order."""
    velocity = {}
    starts = range(0, len(x), batch)
    for step, lr in enumerate(rates):
        rows = slice(starts[step % len(starts)], starts[step % len(starts)] + batch)
        layers = forward(model, x[rows], depth)
        p = np.exp(layers[-1]) / np.exp(layers[-1]).sum(1, keepdims=True)
        delta = (p - np.eye(3)[y[rows]]) / len(p)
        for i in range(depth, 0, -1):
            gradients = {f"fc{i}.weight": delta.T @ layers[i - 1], f"fc{i}.bias": delta.sum(0)}
            delta = delta @ model[f"fc{i}.weight"] * (layers[i - 1] > 0)
            for name, gradient in gradients.items():
                velocity[name] = 0.9 * velocity.get(name, 0) + gradient
                model[name] = model[name] - lr * velocity[name]


@pytest.mark.parametrize(
    ("shape", "depth"), [(["--model", "softmax"], 1), (["--hidden", "9,7"], 3)], ids=str
)
def test_uneven_shards_match_serial_training(cluster, images, tmp_path, shape, depth):
    flags = ["--data", images, *shape, "--optimizer", "sgd", "--lr", 0.1, "--no-shuffle"]
    train(cluster, *flags, "--epochs", 0, "--output", tmp_path / "first")
    flags += ["--epochs", 3, "--batch-size", 8, "--warmup", 2, "--output", tmp_path / "last"]
    output = train(cluster, *flags, workers=3, servers=2)

    x, y = blobs(97, 1)
    model = load_model(tmp_path / "first")
    rates = 0.1 * np.concatenate([[0.5, 1], (1 + np.cos(np.pi * np.arange(13) / 13)) / 2])
    train_serially(model, (x - x.mean()) / x.std(), y, depth, 24, rates)
    trained = load_model(tmp_path / "last")
    for name in model:
        if name.startswith("fc"):
            np.testing.assert_allclose(trained[name], model[name], atol=1e-5)
    test_x, test_y = blobs(200, 2)
    predicted = forward(model, (test_x - x.mean()) / x.std(), depth)[-1].argmax(1)
    assert accuracy(output) == pytest.approx((predicted == test_y).mean())


def test_shuffled_workers_match_one_with_their_joint_batch(cluster, images, tmp_path):
    flags = ["--data", images, "--epochs", 3, "--hidden", 8, "--optimizer", "sgd", "--seed", 5]
    train(cluster, *flags, "--batch-size", 24, "--output", tmp_path / "one")
    train(cluster, *flags, "--batch-size", 8, "--output", tmp_path / "three", workers=3)
    one, three = load_model(tmp_path / "one"), load_model(tmp_path / "three")
    np.testing.assert_allclose(one["fc1.weight"], three["fc1.weight"], atol=1e-5)


@pytest.mark.sanitize
def test_the_bits_depend_on_the_seed_but_not_on_servers_or_transport(cluster, images):
    def checksum(*more, **job):
        flags = ["--data", images, "--epochs", 3, "--batch-size", 8, *more]
        return train(cluster, *flags, workers=3, **job).split()[-1]

    first = checksum()
    assert checksum(servers=3, env={"PSKV_TRANSPORT": "tcp"}) == first
    assert checksum("--seed", 1) != first


@pytest.mark.parametrize(
    "flags",
    [
        ["--kv-store", "dist_async"],
        ["--staleness", 1, "--optimizer", "adagrad"],
        ["--num-parts", 1, "--part-index", 0, "--optimizer", "rmsprop", "--schedule", "linear"],
    ],
    ids=str,
)
def test_other_ways_to_train_also_learn(cluster, images, flags):
    flags = ["--data", images, "--epochs", 8, "--batch-size", 8, *flags]
    assert accuracy(train(cluster, *flags, workers=3, servers=2)) > 0.9


def table(x, y, order, delimiter=","):
    names = [*(f"f{i}" for i in range(12)), "kind"]
    rows = [[*(row * 10.0 ** np.arange(12)), ["oak", "elm", "ash"][c]] for row, c in zip(x, y)]
    return "".join(delimiter.join(str(row[i]) for i in order) + "\n" for row in [names, *rows])


@pytest.mark.sanitize
def test_csv_with_class_names_gaps_and_reordered_test_columns(cluster, tmp_path):
    x, y = blobs(150, 1)
    x = np.where(np.arange(x.size).reshape(x.shape) % 50 == 0, np.nan, x)
    data = write(tmp_path / "train.txt", "Trees\n" + table(x[y.argsort()], np.sort(y), range(13)))
    test = write(tmp_path / "test.csv.gz", table(*blobs(200, 2), range(12, -1, -1), ";"))
    flags = ["--data", data, "--test", test, "--model", "softmax", "--output", tmp_path / "model"]
    assert "--label-column" in refusal(cluster, *flags)
    job = cluster.alone(["pskv-worker", "train", *flags, "--label-column", "kind"])
    job.finish(quiet=False)
    assert accuracy(job["worker 0"].stdout) > 0.9
    assert "missing values (36)" in job.stderr
    assert load_model(tmp_path / "model")["classes"] == ["ash", "elm", "oak"]


def test_a_worker_with_an_empty_shard_sits_out(cluster, tmp_path):
    data = write(tmp_path / "a.csv", "label,a\n0,-1\n1,1\n")
    flags = ["--data", data, "--test", data, "--epochs", 20]
    assert (
        train(cluster, *flags, workers=3).split()[-1]
        == train(cluster, *flags, workers=2).split()[-1]
    )


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ("0,-1\n2,1\n", [], "other classes or features"),
        ("0,-1\n1,1\n1,2\n", [], "their shards would overlap"),
        ("0,-1\n1,1\n1,2\n", ["--num-parts", 1, "--part-index", 0], None),
    ],
)
def test_workers_with_different_data(cluster, tmp_path, rows, flags, message):
    write(tmp_path / "0.csv", "0,-1\n1,1\n")
    write(tmp_path / "1.csv", rows)
    script = 'exec pskv-worker train --epochs 1 --data "$0/$DMLC_WORKER_ID.csv" "$@"'
    job = cluster.start(["sh", "-c", script, tmp_path, *flags])
    if message:
        assert message in job.wait()["worker 0"].stderr
    else:
        job.finish()


def test_the_public_csv_sample_has_an_infinite_feature(cluster):
    flags = ["--data", public_sample("veterans_lung_cancer.csv"), "--label-column", 12]
    assert ':11: column "Survival_label_upper_bound"' in refusal(cluster, *flags)
    assert "training accuracy 1.0000" in train(cluster, *flags, "--ignore-columns", 1)


@pytest.mark.sanitize
def test_one_workers_damaged_file_ends_the_job_with_its_reason(cluster, images):
    labels = images / "t10k-labels-idx1-ubyte"  # only rank 0 reads it
    labels.write_bytes(labels.read_bytes()[:-1])
    job = cluster.start(["pskv-worker", "train", "--data", images]).wait()
    assert all(job.statuses.values())
    for name in "worker 0", "worker 1", "scheduler":
        assert "t10k-labels-idx1-ubyte: offset 207: the file is cut short" in job[name].stderr


def test_mistakes_are_named(cluster, images, tmp_path):
    table = write(tmp_path / "a.csv", "label,a\n0,1\n1,2\n")
    for flags, message in [
        ([], "--data is missing"),
        (["--data", images, "--epoch", 1], "did you mean --epochs?"),
        (["--data", images, "--hidden", "8,,4"], "--hidden: expected"),
        (["--data", images, "--momentum", 0.5], "--momentum needs"),
        (["--data", images, "--part-index", 1], "must be below num_parts"),
        (["--data", images, "--optimizer", "sgd", "--lr", 1e20], "training diverged"),
        (["--data", images, "--output", tmp_path / "no/model"], "cannot write"),
        (["--data", images, "--test", table], "have 1 features, but the training examples have 12"),
        (["--data", tmp_path / "absent"], "No such file"),
        (["--data", write(tmp_path / "b.csv", "")], "no examples"),
        (["--data", write(tmp_path / "c.csv", "0.5,1\n1,2\n")], "c.csv:1: the label 0.5 is not a"),
        (["--data", table, "--test", write(tmp_path / "d.csv", "7,1\n")], 'the label "7"'),
        (["--data", table, "--test", write(tmp_path / "e.csv", "1,1\n\n7,1\n")], "e.csv:3: no "),
    ]:
        assert message in refusal(cluster, *flags)
    write(images / "train-labels-idx1-ubyte", idx_bytes(np.zeros(96, np.uint8)))
    assert "has 96 labels" in refusal(cluster, "--data", images)
    (images / "train-labels-idx1-ubyte").unlink()
    assert "found no labels file" in refusal(cluster, "--data", images)


def test_only_a_terminal_gets_a_progress_bar(cluster, images):
    flags = ["--data", images, "--epochs", 2]
    assert "\033" not in train(cluster, *flags)
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        command = ["pskv-worker", "train", *map(str, flags)]
        subprocess.run(command, stdout=terminal, env={**os.environ, "TERM": "xterm"}, check=True)
        shown = b""
        while b"weights checksum" not in shown:
            shown += screen.read(4096)
    assert re.search(rb"\repoch 1/2  \[[#.]{30}\] +\d+%.*\r\x1b\[Kepoch 1/2  loss", shown)


@pytest.mark.slow
@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="dataset-fashion-mnist is not installed")
def test_fashion_mnist(cluster):
    flags = ["--model", "mlp", "--data", FASHION_MNIST]
    output = train(cluster, *flags, workers=2, servers=2, timeout_s=LONG_JOB_S)
    assert output.startswith("mlp 784-256-10 on 60000 examples")
    assert accuracy(output) >= 0.875

"""The sparse trainer's --min-count, --ttl, --missing and --dtype."""

import re
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

from checkpoints import output as checkpoint_output
from clicks import (
    Clicks,
    first_row,
    libsvm_bytes,
    log_loss,
    logits_by_definition,
    numerical_gradient,
    sigmoid,
)
from data_files import write
from training import refusal, rounds_of, table_counts, train

LOGISTIC = ["--model", "logistic"]
STORED = Path(__file__).parents[1] / "stored/trainer-format-1"
NUM_IDS, SEED, LR = 24, 5, 0.3


def drifting(path, count, seed):
    """Ids come into fashion and go out of it, and some are rare."""
    rng = np.random.default_rng(seed)
    distance = np.abs(np.arange(NUM_IDS) - np.linspace(0, NUM_IDS, count)[:, None])
    x = rng.normal(0, 1.5, distance.shape).round(2) * (rng.random(distance.shape) < 0.6**distance)
    y = (x.sum(1) + rng.normal(size=count) > 0.5).astype(int)
    lines = [
        f"{label} " + "".join(f"{i}:{v} " for i, v in enumerate(row) if v) + f"# {n}\n"
        for n, (label, row) in enumerate(zip(y, x))
    ]
    return write(path, "".join(lines)), x, y


class Model:
    """The manual's rules for a row's life, with Adagrad."""

    def __init__(self, dim, min_count, ttl, bias):
        self.first = np.array([first_row(SEED, i, dim) if dim > 1 else [0] for i in range(NUM_IDS)])
        self.min_count, self.ttl, self.expired, self.version = min_count, ttl, 0, 0
        self.bias, self.bias_squares = bias, 1
        self.rows, self.squares = np.zeros(self.first.shape), np.ones(self.first.shape)
        self.exists = np.zeros(NUM_IDS, bool)
        self.counts, self.times = np.zeros((2, NUM_IDS), int)

    def create(self, wanted):
        new = wanted & ~self.exists
        self.rows[new], self.squares[new] = self.first[new], 1
        self.counts[new], self.times[new], self.exists[new] = 0, self.version, True

    def pull(self, named):
        self.create(named & (self.min_count == 1))
        return np.append(self.bias, self.rows * self.exists[:, None])

    def update(self, named, gradient):
        self.bias_squares += gradient[0] ** 2
        self.bias -= LR * gradient[0] / np.sqrt(self.bias_squares)
        self.counts += named & ~self.exists
        self.create(self.counts >= self.min_count)
        of_rows = gradient[1:].reshape(NUM_IDS, -1) * (named & self.exists)[:, None]
        self.squares += of_rows**2
        self.rows -= LR * of_rows / np.sqrt(self.squares)
        self.times[named] = self.version
        self.version += 1
        stale = self.version - self.times > (self.ttl or np.inf)
        self.expired += np.count_nonzero(stale & self.exists)
        self.exists[stale], self.counts[stale] = False, 0


def logits_of(parameters, x):
    return logits_by_definition(x, parameters[1:].reshape(NUM_IDS, -1), parameters[0])


@pytest.mark.parametrize(
    ("factors", "min_count", "ttl", "missing"),
    [
        (0, 18, 0, None),
        (2, 1, 2, None),
        (2, 1, 2, "zeros"),
        pytest.param(2, 3, 2, None, marks=pytest.mark.sanitize),
    ],
)
def test_training_matches_numpy(cluster, tmp_path, factors, min_count, ttl, missing):
    data, x, y = drifting(tmp_path / "a.svm", 120, 1)
    test, test_x, _ = drifting(tmp_path / "b.svm", 60, 2)
    flags = ["--model", "fm", "--factors", factors] if factors else [*LOGISTIC]
    flags += ["--data", data, "--test", test, "--predictions", tmp_path / "p", "--seed", SEED]
    flags += ["--lr", LR, "--epochs", 2, "--batch-size", 3, "--min-count", min_count]
    flags += ["--ttl", ttl] * bool(ttl) + ["--missing", missing] * bool(missing)
    output = train(cluster, *flags, workers=3, servers=2)

    model = Model(1 + factors, min_count, ttl, np.log(y.mean() / (1 - y.mean())))
    for epoch in range(2):
        rounds = rounds_of(data, 3, 3, ["--seed", SEED, "--epoch", epoch])
        ahead = model.pull(x[rounds[0]].any(0))
        for n, following in zip(rounds, [*rounds[1:], []]):
            seen, ahead = ahead, model.pull(x[following].any(0))

            def loss(parameters, n=n):
                return log_loss(y[n], logits_of(parameters, x[n])) * len(n)

            model.update(x[n].any(0), numerical_gradient(loss, seen))

    rows, candidates = np.count_nonzero(model.exists), np.count_nonzero(model.counts)
    assert 0 < rows < NUM_IDS
    assert (candidates > 0, model.expired > 0) == (min_count > 1, ttl > 0)
    assert table_counts(output) == (rows, candidates, model.expired, 0)
    absent = 0 if missing or min_count > 1 else model.first
    final = np.append(model.bias, np.where(model.exists[:, None], model.rows, absent))
    assert_allclose(np.loadtxt(tmp_path / "p"), sigmoid(logits_of(final, test_x)), atol=2e-5)


@pytest.mark.parametrize(
    ("mode", "ids_in_update"), [([], 3), (["--staleness", 1], 1), (["--kv-store", "dist_async"], 1)]
)
def test_an_update_is_a_round_or_one_workers_step(cluster, tmp_path, mode, ids_in_update):
    """Each example has an id of its own, so no id gets a row, and the bias alone predicts."""
    labels = (np.arange(60) % 4 == 0).astype(np.uint8)
    data = write(tmp_path / "a.svm", libsvm_bytes(np.arange(60)[:, None], labels))
    flags = [*LOGISTIC, "--data", data, "--test", data, "--predictions", tmp_path / "p", *mode]
    flags += ["--epochs", 1, "--no-shuffle", "--batch-size", 1, "--min-count", 2, "--ttl", 7]
    flags += ["--lr", 0.01, "--output", tmp_path / "m"]
    # Two servers may get async pushes in different orders, and so differ on which are the last.
    output = train(cluster, *flags, workers=3, servers=1 if mode else 2)
    assert table_counts(output) == (0, 7 * ids_in_update, 0, 0)
    assert_allclose(np.loadtxt(tmp_path / "p"), 0.25, atol=0.03)
    assert safetensors.numpy.load_file(tmp_path / "m")["features.rows"].shape == (0, 1)


def test_a_rehearsal_keeps_rows_for_as_many_epochs_as_the_run(cluster, tmp_path):
    """Three workers make 20 rounds in an epoch, or 60 updates if pushes are applied on arrival."""
    ids, labels, _ = Clicks([(60, 0.7)]).draw(1200, 1)
    data = write(tmp_path / "a.svm", libsvm_bytes(ids, labels))

    def epochs(*flags):
        output = train(cluster, *LOGISTIC, "--data", data, "--batch-size", 20, *flags, workers=3)
        return re.search(r"epoch 1/(\d+)", output)[1]

    scaled = epochs("--ttl", 8, "--kv-store", "dist_async")
    assert scaled == epochs("--ttl", 3) != epochs("--ttl", 8)


@pytest.fixture
def clicks(tmp_path):
    """Most ids of the last field are rare."""
    model = Clicks([(10, 1), (100, 1), (3000, 0.1)])
    data = write(tmp_path / "train.svm", libsvm_bytes(*model.draw(4000, 1)[:2]))
    test = write(tmp_path / "test.svm", libsvm_bytes(*model.draw(1000, 2)[:2]))
    return ["--data", data, "--test", test, "--epochs", 2, "--batch-size", 50]


@pytest.mark.parametrize(
    "model", [["--model", "fm"], [*LOGISTIC, "--optimizer", "ftrl", "--l1", 1]], ids=["fm", "ftrl"]
)
def test_16_bit_rows_train_as_float32_does(cluster, tmp_path, clicks, model):
    def rows(dtype):
        flags = [*model, *clicks, "--dtype", dtype, "--output", tmp_path / "m"]
        train(cluster, *flags, workers=2, servers=2)
        with safetensors.safe_open(tmp_path / "m", "numpy") as file:
            return file.get_tensor("features.rows")

    wide = rows("float32")
    assert np.abs(wide).max() > 0.5
    for dtype, tolerance in (np.float16, 0.005), (ml_dtypes.bfloat16, 0.04):
        narrow = rows(np.dtype(dtype).name)
        assert narrow.dtype == dtype
        assert_allclose(narrow.astype(np.float32), wide, atol=tolerance)
        if "ftrl" in model:
            assert np.mean(narrow == 0) == pytest.approx(np.mean(wide == 0), abs=0.01)
            assert np.mean(narrow == 0) > 0.5


def test_evicted_rows_are_reported_and_not_written(cluster, tmp_path, clicks):
    flags = [*LOGISTIC, *clicks, "--table-bytes", "40K", "--output", tmp_path / "m"]
    rows, candidates, expired, evicted = table_counts(train(cluster, *flags, workers=2))
    ids = safetensors.numpy.load_file(tmp_path / "m")["features.ids"]
    assert len(ids) == rows <= 40 * 1024 // 40
    assert evicted > 1000
    assert candidates == expired == 0
    assert_array_equal(ids[:10], np.arange(10))


@pytest.mark.sanitize
def test_a_resume_in_mid_epoch_gives_the_same_model_and_counts(cluster, tmp_path, clicks):
    ckpt, model = tmp_path / "ckpt", tmp_path / "m"
    flags = ["--model", "fm", *clicks, "--min-count", 2, "--ttl", 25, "--dtype", "bfloat16"]
    flags += ["--output", model, "--checkpoint", ckpt, "--checkpoint-every", 70, "--resume"]
    counts, expected = table_counts(train(cluster, *flags, workers=2)), model.read_bytes()
    assert all(counts[:3])
    shutil.rmtree(max(ckpt.glob("checkpoint-*")))
    model.unlink()
    output = train(cluster, *flags, workers=2, servers=3)
    assert "resumed after step 70, in epoch 2" in output
    assert (table_counts(output), model.read_bytes()) == (counts, expected)


def test_a_resumed_run_may_change_all_but_the_dtype(cluster, tmp_path):
    """Step n has the id n alone."""
    labels = np.arange(20, dtype=np.uint8) % 2
    data = write(tmp_path / "a.svm", libsvm_bytes(np.arange(20)[:, None], labels))
    flags = [*LOGISTIC, "--data", data, "--no-shuffle", "--batch-size", 1, "--epochs", 1]
    flags += ["--checkpoint", tmp_path / "ckpt", "--resume"]
    half = [*flags, "--dtype", "float16"]
    assert table_counts(train(cluster, *half, "--ttl", 12)) == (12, 0, 8, 0)
    assert table_counts(train(cluster, *half, "--ttl", 5)) == (5, 0, 15, 0)
    message = refusal(cluster, *flags, "--ttl", 12)
    assert 'key "features" has dtype float32 in the job, but dtype float16 in' in message
    more = ["--epochs", 2, "--min-count", 2, "--seed", 1]
    assert table_counts(train(cluster, *half, *more)) == (12, 8, 8, 0)


def test_a_stored_checkpoint_takes_the_new_flags(cluster, tmp_path):
    ckpt = tmp_path / "ckpt"
    shutil.copytree(STORED / "fm", ckpt / "checkpoint-00000001")
    flags = ["--model", "fm", "--factors", 2, "--data", STORED / "parts", "--epochs", 2]
    flags += ["--test", STORED / "test.csv", "--predictions", tmp_path / "p", "--batch-size", 30]
    flags += ["--checkpoint", ckpt, "--resume", "--ttl", 100, "--min-count", 2]
    assert "but dtype float32 in" in refusal(cluster, *flags, "--dtype", "bfloat16")
    assert "resumed after step 7, in epoch 1" in train(cluster, *flags)
    assert_allclose(np.loadtxt(tmp_path / "p"), np.loadtxt(STORED / "predictions.txt"), 1e-5)
    assert b"min_count 2; ttl 100" in checkpoint_output(cluster, "inspect", ckpt)


def test_mistakes_are_named(cluster, tmp_path):
    data = ["--data", write(tmp_path / "a.svm", "1 1:1\n0 2:1\n")]
    for flags, message in [
        (["--min-count", 0], '--min-count: expected a whole number from 1 to 1000, found "0"'),
        (["--min-count", 1001], "--min-count: expected a whole number from 1 to 1000"),
        (["--ttl", 0], "--ttl: expected a whole number from 1 to 1000000000"),
        (["--ttl", "7d"], "--ttl: expected a whole number"),
        (["--min-count", 4, "--ttl", 250_000_001], "--min-count 4, --ttl can be at most 250000000"),
        (["--dtype", "float64"], "--dtype: expected one of float32|float16|bfloat16"),
        (["--missing", "mean"], "--missing: expected one of init|zeros"),
        (["--missing", "init", "--min-count", 2], "with --min-count, a feature without a row"),
        (["--missing", "init", "--output", tmp_path / "m"], "with --output, a feature without"),
    ]:
        assert message in refusal(cluster, "--model", "fm", *data, *flags)
    for flag, value in {"min-count": 1, "ttl": 1, "missing": "init", "dtype": "float32"}.items():
        assert f"--{flag} needs --model logistic or fm" in refusal(
            cluster, *data, f"--{flag}", value
        )
    train(cluster, "--model", "fm", *data, "--min-count", 4, "--ttl", 250_000_000)

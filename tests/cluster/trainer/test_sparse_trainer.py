"""`pskv-worker train --model logistic` and `fm` against NumPy, and on data with a known answer."""

import re

import numpy as np
import pytest

from clicks import (
    Clicks,
    auc,
    first_row,
    libsvm_bytes,
    log_loss,
    logits_by_definition,
    numerical_gradient,
    sigmoid,
)
from data_files import public_sample, write
from harness import LONG_JOB_S
from training import refusal, rounds_of, train

LOGISTIC = ["--model", "logistic"]
IDS = [0, 1, 7, 2**24 + 1, 2**53 + 1, 2**53 + 2, 2**64 - 1]


def figure(output, name):
    return float(re.search(rf"^{name} (\d+\.\d{{4}})$", output, re.MULTILINE)[1])


def predictions(cluster, tmp_path, *flags, **job):
    train(cluster, *flags, "--predictions", tmp_path / "predictions", **job)
    return np.loadtxt(tmp_path / "predictions")


def weighted_examples(count, seed):
    """Rows of very different lengths, some empty, so that shards of equal bytes are uneven."""
    rng = np.random.default_rng(seed)
    present = rng.random((count, len(IDS))) < np.linspace(0, 1, count)[:, None]
    x = rng.normal(0, 1.5, present.shape).round(2) * present
    y = np.where(x[:, 0] * x[:, 1] + x[:, 2] + rng.normal(size=count) > 0.5, 1, -1)
    weights = rng.choice([0.5, 1, 2], count)
    lines = [
        f"{label:+}:{weight} " + "".join(f"{i}:{v} " for i, v in zip(IDS, row) if v) + f"# {n}\n"
        for n, (label, weight, row) in enumerate(zip(y, weights, x))
    ]
    return x, y, weights, "".join(lines)


@pytest.mark.parametrize(
    ("factors", "optimizer", "shuffle"),
    [
        (0, "sgd", False),
        (0, "adagrad", True),
        pytest.param(3, "sgd", False, marks=pytest.mark.sanitize),
        (3, "adagrad", True),
    ],
)
def test_training_matches_numpy(cluster, tmp_path, factors, optimizer, shuffle):
    x, y, weights, text = weighted_examples(90, 1)
    test_x, test_y, test_weights, test_text = weighted_examples(60, 2)
    data, test = write(tmp_path / "a.svm", text), write(tmp_path / "b.svm", test_text)
    lr, epochs = (0.1 if optimizer == "sgd" else 0.2), 4
    flags = ["--model", "fm", "--factors", factors] if factors else [*LOGISTIC]
    flags += ["--data", data, "--test", test, "--predictions", tmp_path / "predictions"]
    flags += ["--optimizer", optimizer, "--lr", lr, "--epochs", epochs, "--batch-size", 4]
    flags += ["--seed", 5] if shuffle else ["--seed", 5, "--no-shuffle", "--schedule", "linear"]
    output = train(cluster, *flags, workers=3, servers=2)

    def logits(parameters, x):
        return logits_by_definition(x, parameters[1:].reshape(len(IDS), -1), parameters[0])

    rows = [first_row(5, i, 1 + factors) if factors else [0] for i in IDS]
    now = np.append(np.log(weights[y > 0].sum() / weights[y < 0].sum()), rows)
    squares = np.ones_like(now)
    for epoch in range(epochs):
        rounds = rounds_of(data, 3, 4, ["--seed", 5, "--epoch", epoch] if shuffle else [])
        seen = now  # what a batch computes with lacks the round just before it
        for step, n in enumerate(rounds):

            def loss(parameters, n=n):
                return log_loss(y[n], logits(parameters, x[n]), weights[n]) * weights[n].sum()

            gradient, seen = numerical_gradient(loss, seen), now
            squares += gradient**2 if optimizer == "adagrad" else 0
            left = 1 if shuffle else 1 - (epoch + step / len(rounds)) / epochs
            now = now - lr * left * gradient / np.sqrt(squares)

    expected = logits(now, test_x)
    assert not factors or np.std(expected - test_x @ now[1 :: 1 + factors]) > 0.3
    np.testing.assert_allclose(np.loadtxt(tmp_path / "predictions"), sigmoid(expected), atol=2e-5)
    for name, value in {
        "test log loss": log_loss(test_y, expected, test_weights),
        "test AUC": auc(test_y, expected, test_weights),
        "test accuracy": np.average((expected > 0) == (test_y > 0), weights=test_weights),
    }.items():
        assert figure(output, name) == pytest.approx(value, abs=1e-4)


@pytest.fixture
def clicks(tmp_path):
    """The flags for 20,000 examples, and the true model's AUC on the test data."""
    model = Clicks([(10, 1), (30, 1), (100, 1), (100_000, 0.1)])
    data = write(tmp_path / "train.svm", libsvm_bytes(*model.draw(20_000, 1)[:2]))
    ids, labels, logits = model.draw(5000, 2)
    test = write(tmp_path / "test.svm", libsvm_bytes(ids, labels))
    return ["--data", data, "--test", test], auc(labels, logits)


@pytest.mark.parametrize(
    "flags",
    [
        LOGISTIC,
        [*LOGISTIC, "--epochs", 2, "--kv-store", "dist_async", "--schedule", "cosine"],
        [*LOGISTIC, "--epochs", 2, "--staleness", 0, "--optimizer", "ftrl", "--l1", 1],
        [*LOGISTIC, "--epochs", 2, "--optimizer", "adam", "--lr", 0.05],
        [*LOGISTIC, "--epochs", 1, "--num-parts", 1, "--part-index", 0],
        ["--model", "fm", "--epochs", 1, "--kv-store", "dist_async"],
        ["--model", "fm", "--epochs", 1, "--staleness", 2],
    ],
    ids=lambda flags: " ".join(map(str, flags)),
)
def test_every_mode_comes_near_the_true_model(cluster, clicks, flags):
    files, best = clicks
    output = train(cluster, *flags, *files, workers=3, servers=2)
    assert best > 0.8
    assert figure(output, "test AUC") > best - 0.02


def test_the_bits_depend_on_the_seed_but_not_on_servers_or_transport(cluster, clicks, tmp_path):
    def run(*more, **job):
        flags = ["--model", "fm", *clicks[0], "--epochs", 2, *more]
        return predictions(cluster, tmp_path, *flags, workers=3, **job).tolist()

    first = run()
    assert run(servers=3, env={"PSKV_TRANSPORT": "tcp"}) == first
    assert run("--seed", 1) != first


def test_only_the_factorisation_machine_learns_an_interaction(cluster, tmp_path):
    def table(name, count, seed):
        pairs = np.random.default_rng(seed).integers(20, size=(count, 2))
        rows = "".join(f"u{user},i{item},{(user + item) % 2}\n" for user, item in pairs)
        return write(tmp_path / name, "user,item,label\n" + rows)

    files = ["--data", table("a.csv", 8000, 1), "--test", table("b.csv", 2000, 2), "--epochs", 4]
    assert figure(train(cluster, *LOGISTIC, *files, workers=3), "test accuracy") < 0.6
    assert figure(train(cluster, "--model", "fm", *files, workers=3), "test accuracy") > 0.99


def test_predictions_keep_the_order_of_many_files_and_ties_count_half(cluster, tmp_path):
    """Gzipped files are shared record by record, and there is more than one exchange's worth."""
    model = Clicks([(5, 1)])
    data = write(tmp_path / "train.svm", libsvm_bytes(*model.draw(3000, 1)[:2]))
    ids, labels, _ = model.draw(400_000, 2)
    for name, rows in {"a.svm.gz": slice(300_000), "b.svm": slice(300_000, None)}.items():
        write(tmp_path / "test" / name, libsvm_bytes(ids[rows], labels[rows]))
    flags = [*LOGISTIC, "--data", data, "--test", tmp_path / "test", "--batch-size", 1000]
    flags += ["--epochs", 5, "--predictions", tmp_path / "predictions"]
    output = train(cluster, *flags, workers=3, servers=2)
    found = np.loadtxt(tmp_path / "predictions")
    by_id = np.array([found[ids[:, 0] == i][0] for i in range(5)])
    assert len(set(by_id)) == 5
    np.testing.assert_array_equal(found, by_id[ids[:, 0]])
    assert figure(output, "test AUC") == pytest.approx(auc(labels, found), abs=1e-4)


def test_only_training_fills_the_table(cluster, tmp_path):
    few = write(tmp_path / "few.svm", "1 1:1\n0 2:1\n")
    many = write(tmp_path / "many.svm", libsvm_bytes(*Clicks([(10**6, 1)]).draw(100_000, 1)[:2]))
    flags = [*LOGISTIC, "--epochs", 1, "--batch-size", 2000]
    small = {"workers": 2, "env": {"PSKV_SERVER_MEMORY": "1M"}}
    assert figure(train(cluster, *flags, "--data", few, "--test", many, **small), "test AUC") < 0.51
    job = cluster.start(["pskv-worker", "train", *flags, "--data", many], **small).wait()
    assert "the model does not fit (--table-bytes" in job.stderr
    output = train(cluster, *flags, "--data", many, "--table-bytes", "500K", **small)
    assert "training accuracy" in output


def shop(count, seed):
    """A label that depends on a town, on an id too long for a float, and on a large price."""
    rng = np.random.default_rng(seed)
    town, user = rng.integers(3, size=count), rng.integers(4, size=count)
    price = rng.normal(5000, 300, count).round(2)
    label = town + user + (price - 5000) / 300 > 2.5
    return [
        {"town": ['St "A", B', "Ås", ""][t], "user": 10**17 + u, "price": p, "sold": int(y)}
        for t, u, p, y in zip(town, user.tolist(), price, label)
    ]


def csv_text(rows, names, delimiter=",", spell=lambda name, value: value):
    def line(fields):
        quoted = ('"' + f.replace('"', '""') + '"' if "," in f else f for f in map(str, fields))
        return delimiter.join(quoted) + "\r\n"

    return line(names) + "".join(line(spell(n, row.get(n, 0)) for n in names) for row in rows)


@pytest.mark.sanitize
def test_csv_columns_are_hashed_or_standardised_however_they_are_written(cluster, tmp_path):
    def as_a_spreadsheet_would(name, value):
        spelt = {"user": f"{value},0", "price": str(value).replace(".", ","), "town": value or "NA"}
        return spelt.get(name, "TRUE" if value else "false")

    names = ["town", "user", "price", "sold"]
    data = write(tmp_path / "a.csv", csv_text(shop(3000, 1), names))
    plain = csv_text(shop(500, 2), names)
    flags = [*LOGISTIC, "--data", data, "--label-column", "sold", "--epochs", 10, "--lr", 0.5]
    flags += ["--predictions", tmp_path / "first"]
    output = train(cluster, *flags, "--test", write(tmp_path / "b.csv", plain), workers=3)
    assert 'categorical features "town" "user"\nnumeric features "price"\n' in output
    assert figure(output, "test accuracy") > 0.95
    for text in (
        csv_text(shop(500, 2), ["extra", *reversed(names)], ";", as_a_spreadsheet_would),
        plain.partition("\n")[2],
    ):
        test = write(tmp_path / "c.txt", text)
        found = predictions(cluster, tmp_path, *flags[:-2], "--test", test, workers=3)
        np.testing.assert_array_equal(found, np.loadtxt(tmp_path / "first"))


def test_test_data_whose_categories_are_spelt_otherwise_draws_a_note(cluster, tmp_path):
    def table(name, day):
        """Each worker's shard has towns of its own, in another order in the test data."""
        towns = sorted(range(60), reverse=name == "b.csv")
        rows = "".join(f"{town % 2},town {town},{day}\n" for town in towns)
        return write(tmp_path / name, "label,town,day\n" + rows)

    files = ["--data", table("a.csv", "2024-03-12"), "--test", table("b.csv", "12/03/2024")]
    job = cluster.start(["pskv-worker", "train", *LOGISTIC, *files, "--epochs", 1], workers=3)
    job.finish(quiet=False)
    [note] = job.stderr.splitlines()
    assert 'b.csv: column "day": 60 of 60 sampled examples have a category that is not' in note


def test_numeric_columns_take_the_mean_and_spread_of_all_shards(cluster, tmp_path):
    ages = np.array([20, 21, 25, np.nan, 40, 60, 61, 70, 90])
    labels = np.array([0, 0, 0, 1, 0, 1, 0, 1, 1])
    rows = "".join(f"{label},{age:.0f}\n" for label, age in zip(labels, ages))
    data = write(tmp_path / "a.csv", "label,age\n" + rows)
    flags = [*LOGISTIC, "--data", data, "--test", data, "--epochs", 1, "--optimizer", "sgd"]
    assert 'categorical features "age"' in train(cluster, *flags)
    flags += ["--numeric-columns", "age", "--lr", 0.5]
    x = np.nan_to_num((ages - np.nanmean(ages)) / np.nanstd(ages))
    expected = sigmoid(np.log(4 / 5) - 0.5 * (4 / 9 - labels) @ x * x)
    np.testing.assert_allclose(predictions(cluster, tmp_path, *flags, workers=3), expected, 1e-5)


@pytest.mark.parametrize("mode", [[], ["--staleness", 0], ["--kv-store", "dist_async"]], ids=str)
def test_more_workers_than_examples(cluster, tmp_path, mode):
    data, test = write(tmp_path / "a.svm", "1 1:1\n0 2:1\n"), write(tmp_path / "b.svm", "1 1:1\n")
    flags = [*LOGISTIC, "--data", data, "--test", test, "--epochs", 3, *mode]
    output = train(cluster, *flags, workers=4)
    assert "test AUC undefined" in output
    assert figure(output, "test accuracy") == 1


def test_mistakes_are_named(cluster, tmp_path):
    def file(name, text):
        return write(tmp_path / name, text)

    good, table = file("a.svm", "1 1:1\n0 2:1\n"), file("a.csv", "label,a,b\n0,x,0.5\n1,y,1\n")
    for flags, message in [
        ([file("b.svm", "1 1:1\n2 2:1\n")], "b.svm:2: expected a label of 0, 1 or -1, found 2"),
        ([file("c.svm", "1 1:1\n0 2:1\n-1 3:1\n")], "labels of both 0 and -1"),
        ([file("d.svm", "1 1:1\n1 2:1\n")], "all examples have the same label"),
        ([file("e.svm", "")], "no examples"),
        ([file("f.svm", "1\n0\n")], "labels but no features"),
        ([file("b.csv", "label,a\nyes,x\nno,y\n")], 'a label of 0, 1 or -1, found "yes"'),
        ([file("c.csv", "click,a\n0,x\n1,y\n")], "choose one with --label-column"),
        ([table, "--numeric-columns", "a"], 'a.csv:2: column "a": expected a number'),
        ([table, "--numeric-columns", "label"], "is not a feature"),
        ([table, "--test", file("d.csv", "label,a\n0,x\n")], 'there is no column "b"'),
        ([table, "--test", good], "is libsvm, but the training data is CSV"),
        ([good, "--test", table], "it is CSV, but the data that it must match is libsvm"),
        ([good, "--test", file("g.svm", "1 1:x\n")], "g.svm:1: expected index:value"),
        ([good, "--ignore-columns", 1], "has no columns to name"),
        ([good, "--predictions", tmp_path / "p"], "--predictions needs --test"),
        ([good, "--test", good, "--predictions", good], "is this run's data"),
        ([good, "--test", good, "--predictions", tmp_path / "no/p"], "cannot write"),
        ([good, "--factors", 4], "--factors needs --model fm"),
        ([good, "--threads", 2], "--threads needs --model softmax or mlp"),
        ([good, "--part-index", 1], "must be below num_parts"),
        ([file("h.svm", "1 1:1e30\n0 2:1\n"), "--optimizer", "sgd"], "training diverged"),
    ]:
        assert message in refusal(cluster, *LOGISTIC, "--data", *flags)
    assert "use --model logistic" in refusal(cluster, "--data", good)


def test_agaricus(cluster):
    data, test = public_sample("agaricus.txt.train"), public_sample("agaricus.txt.test")
    output = train(cluster, *LOGISTIC, "--data", data, "--test", test, workers=3, servers=2)
    assert output.startswith("logistic on 6513 examples, with 3 workers and 2 servers")
    assert figure(output, "test accuracy") >= 0.995
    assert figure(output, "test log loss") < 0.018


@pytest.mark.slow
def test_ten_million_ids_train_as_well_as_in_one_process(cluster, tmp_path):
    common = [(size, 0.5) for size in (10, 100, 1000, 1000, 10_000)]
    model = Clicks(common + [(2_000_000, 0.05)] * 20)
    ids, labels, _ = model.draw(600_000, 1)
    assert np.count_nonzero(np.bincount(ids.ravel())) >= 10_000_000
    data = write(tmp_path / "train.svm", libsvm_bytes(ids, labels))
    ids, labels, logits = model.draw(50_000, 2)
    test = write(tmp_path / "test.svm", libsvm_bytes(ids, labels))
    flags = [*LOGISTIC, "--data", data, "--test", test]
    alone = figure(train(cluster, *flags, timeout_s=LONG_JOB_S), "test AUC")
    together = figure(
        train(cluster, *flags, workers=3, servers=2, timeout_s=LONG_JOB_S), "test AUC"
    )
    data.unlink()
    assert together == pytest.approx(alone, abs=0.01)
    assert together > auc(labels, logits) - 0.03 > 0.7

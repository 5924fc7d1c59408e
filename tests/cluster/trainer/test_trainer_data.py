"""What `pskv-worker train` makes of its data: columns, labels, defaults, and stored checkpoints."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from checkpoints import in_own_mounts
from clicks import sigmoid
from data_files import write
from training import refusal, train

LOGISTIC = ["--model", "logistic"]
STORED = Path(__file__).parents[1] / "stored/trainer-format-1"


def figure(output, name):
    return float(re.search(rf"^{name} (\S+)$", output, re.MULTILINE)[1])


def table(path, columns, order=None, header=True):
    names = list(order or columns)
    rows = [names] * header + list(zip(*(columns[name] for name in names)))
    return write(path, "".join(",".join(map(str, row)) + "\n" for row in rows))


def two_signals(count, seed):
    """The label follows a - b, so that swapping the two columns turns it round."""
    a, b = np.random.default_rng(seed).normal(size=(2, count)).round(3)
    return {"a": a, "b": b, "label": (a > b).astype(int)}


def with_own_files(cluster, folder, *flags, workers=2):
    script = 'exec pskv-worker train --data "$0/$DMLC_WORKER_ID.csv" "$@"'
    own = ["--num-parts", 1, "--part-index", 0]
    return cluster.start(["sh", "-c", script, folder, *own, *flags], workers=workers).wait()


@pytest.mark.sanitize
@pytest.mark.parametrize("model", ["softmax", "mlp", "logistic", "fm"])
def test_workers_own_files_are_matched_by_name(cluster, tmp_path, model):
    table(tmp_path / "0.csv", two_signals(300, 0))
    test = table(tmp_path / "test.csv", two_signals(300, 2), ["b", "label", "a"])
    figures = []
    for order in (["a", "b", "label"], ["label", "b", "a"]):
        table(tmp_path / "1.csv", two_signals(300, 1), order)
        flags = ["--model", model, "--test", test, "--epochs", 10, "--lr", 0.1, "--no-shuffle"]
        job = with_own_files(cluster, tmp_path, *flags)
        job.finish()
        assert figure(job["worker 0"].stdout, "test accuracy") > 0.95
        figures.append(job["worker 0"].stdout.partition("test ")[2])
    assert figures[0] == figures[1]
    assert 'label column "label"\n' in job["worker 0"].stdout


@pytest.mark.parametrize("model", ["softmax", "logistic"])
def test_own_files_that_cannot_be_matched_are_refused(cluster, tmp_path, model):
    table(tmp_path / "0.csv", two_signals(20, 0))
    for text, message in [
        ("a,c,label\n0.5,1.5,0\n1.5,0.5,1\n", 'there is no column "b"'),
        ("a,b,c,label\n0.5,1.5,1,0\n1.5,0.5,1,1\n", "3 features, not 2"),
        ("0,0.5,1.5\n1,1.5,0.5\n", "give both a header"),
    ]:
        write(tmp_path / "1.csv", text)
        job = with_own_files(cluster, tmp_path, "--model", model, "--epochs", 1)
        assert message in job["worker 0"].stderr


@pytest.mark.parametrize("model", ["softmax", "logistic"])
def test_own_files_of_one_size_are_not_taken_for_shared_ones(cluster, tmp_path, model):
    for rank in (0, 1):
        write(tmp_path / f"{rank}.csv", f"label,x\n0,{rank}.5\n1,7.5\n")
    script = 'exec pskv-worker train --data "$0/$DMLC_WORKER_ID.csv" --epochs 1 "$@"'
    job = cluster.start(["sh", "-c", script, tmp_path, "--model", model], workers=2).wait()
    assert "their shards would overlap" in job["worker 0"].stderr


def test_the_middle_of_an_epoch_is_refused_when_examples_have_changed_places(cluster, tmp_path):
    rows = ["label,x\n", *(f"{i % 2},{i}\n" for i in range(8))]
    data = write(tmp_path / "a.csv", "".join(rows))
    flags = ["--data", data, "--epochs", 1, "--batch-size", 2, "--checkpoint-every", 2]
    flags += ["--checkpoint", tmp_path / "ckpt", "--resume"]
    train(cluster, *flags)
    shutil.rmtree(max((tmp_path / "ckpt").glob("checkpoint-*")))
    rows[1], rows[7] = rows[7], rows[1]
    write(data, "".join(rows))
    assert "it had other data" in refusal(cluster, *flags)


def test_test_data_without_a_header_has_the_positions_of_the_training_data(cluster, tmp_path):
    data = table(tmp_path / "0.csv", two_signals(300, 0))
    test = ["--test", table(tmp_path / "test.csv", two_signals(300, 2), header=False)]
    output = train(cluster, "--model", "softmax", "--data", data, *test, "--epochs", 20, "--lr", 1)
    assert figure(output, "test accuracy") > 0.95
    table(tmp_path / "1.csv", two_signals(300, 1), ["b", "a", "label"])
    assert "test.csv needs a header" in with_own_files(cluster, tmp_path, *LOGISTIC, *test).stderr


def test_a_column_that_is_constant_on_worker_0_still_counts(cluster, tmp_path):
    data = two_signals(300, 0)
    table(tmp_path / "0.csv", {**data, "b": 0 * data["b"], "label": (data["a"] > 0).astype(int)})
    table(tmp_path / "1.csv", two_signals(300, 1))
    test = table(tmp_path / "test.csv", two_signals(300, 2))
    flags = ["--model", "softmax", "--test", test, "--epochs", 50, "--lr", 0.1]
    job = with_own_files(cluster, tmp_path, *flags)
    assert figure(job["worker 0"].stdout, "test accuracy") > 0.95


@pytest.mark.parametrize("model", ["softmax", "logistic"])
def test_a_resumed_run_keeps_the_checkpoints_columns_and_scales(cluster, tmp_path, model):
    data, test = tmp_path / "a.csv", table(tmp_path / "test.csv", two_signals(300, 2))
    flags = ["--model", model, "--data", data, "--test", test, "--epochs", 5, "--lr", 0.5]
    flags += ["--checkpoint", tmp_path / "ckpt", "--resume"]
    table(data, two_signals(300, 0))
    first = train(cluster, *flags)
    assert figure(first, "test accuracy") > 0.9
    table(data, {"b": [9, 70], "label": [0, 1], "a": [3, 500]})
    assert train(cluster, *flags).partition("test ")[2] == first.partition("test ")[2]
    table(data, {"b": [9, 70], "label": [0, 1], "c": [3, 500]})
    assert "the columns must be those of the checkpoint's model" in refusal(cluster, *flags)


def test_a_resumed_run_keeps_the_checkpoints_classes(cluster, tmp_path):
    def animals(**places):
        rows = "".join(f"{name},{x}\n" for name, x in places.items())
        return "label,x\n" + rows * 10

    data = write(tmp_path / "a.csv", animals(cat=-1, dog=0, emu=1))
    flags = ["--model", "softmax", "--data", data, "--lr", 0.5, "--schedule", "constant"]
    flags += ["--checkpoint", tmp_path / "ckpt", "--checkpoint-every", 100, "--resume", "--epochs"]
    train(cluster, *flags, 30)
    write(data, animals(dog=0, emu=1))
    for epochs in (31, 32):
        output = train(cluster, *flags, epochs, "--output", tmp_path / "model")
        assert figure(output, "training accuracy") == 1
        assert re.search(rb"cat\W+dog\W+emu", (tmp_path / "model").read_bytes())
    write(data, animals(dog=0, emu=1, fox=2))
    assert 'a.csv:4: no class of the checkpoint\'s model has the label "fox"' in refusal(
        cluster, *flags, 33
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("model", ["softmax", "logistic"])
@pytest.mark.parametrize("header", [True, False])
def test_a_resumed_run_must_have_the_checkpoints_label(cluster, tmp_path, model, header):
    columns = two_signals(20, 0)
    data = table(tmp_path / "a.csv", {**columns, "buy": 1 - columns["label"]}, header=header)
    flags = ["--model", model, "--data", data, "--epochs", 1, "--checkpoint", tmp_path / "ckpt"]
    same = [*flags, "--resume", "--label-column", 2, "--ignore-columns", 3]
    train(cluster, *same)
    message = refusal(cluster, *flags, "--resume", "--label-column", 3, "--ignore-columns", 2)
    new, old = ('"buy"', '"label"') if header else ("3 (from 0)", "2")
    assert f"column is {new} in {data}, but {old} in the checkpoint's model" in message
    assert "resumed" in train(cluster, *same)


def test_without_resume_every_worker_names_the_checkpoint_that_is_in_the_way(cluster, tmp_path):
    flags = ["--data", table(tmp_path / "a.csv", two_signals(20, 0)), "--epochs", 1]
    flags += ["--checkpoint", tmp_path / "ckpt"]
    train(cluster, *flags, workers=3)
    for model in ("mlp", "softmax", "logistic"):
        job = cluster.start(["pskv-worker", "train", *flags, "--model", model], workers=3).wait()
        assert all("already has a checkpoint" in job[name].stderr for name in job.workers)


def notes(cluster, *flags):
    job = cluster.alone(["pskv-worker", "train", "--kv-store", "local", *flags])
    job.finish(quiet=False)
    return job.stderr


@pytest.mark.parametrize("model", ["softmax", "logistic"])
@pytest.mark.parametrize("headers", [(True, False), (True, True), (False, False)])
def test_files_that_can_be_matched_draw_no_note(cluster, tmp_path, model, headers):
    first, second = (
        table(tmp_path / f"{i}.csv", two_signals(20, i), ["label", "a", "b"], header)
        for i, header in enumerate(headers)
    )
    flags = ["--model", model, "--epochs", 1]
    saving = [*flags, "--checkpoint", tmp_path / "ckpt", "--resume"]
    assert "note" not in notes(cluster, *saving, "--data", first, "--test", second)
    assert "note" not in notes(cluster, *flags, "--data", tmp_path / "?.csv")
    assert "note" not in notes(cluster, *saving, "--data", second)
    with_own_files(cluster, tmp_path, *flags).finish()


@pytest.mark.parametrize("model", ["softmax", "logistic"])
def test_a_header_that_cannot_be_matched_is_refused_unless_it_is_ignored(cluster, tmp_path, model):
    def run_all(run, *more):
        flags = ["--model", model, "--epochs", 1, *more]
        own = with_own_files(cluster, tmp_path, *flags)["worker 0"]
        shutil.copytree(tmp_path / "saved", tmp_path / "ckpt", dirs_exist_ok=True)
        return [
            run(cluster, *flags, "--data", first, "--test", second),
            run(cluster, *flags, "--data", tmp_path / "?.csv"),
            run(cluster, *flags, "--data", second, "--checkpoint", tmp_path / "ckpt", "--resume"),
            own.stdout + own.stderr,
        ]

    order = ["label", "a", "b"]
    first, second = (table(tmp_path / f"{i}.csv", two_signals(50, i), order, False) for i in (0, 1))
    train(
        cluster,
        "--model",
        model,
        "--epochs",
        1,
        "--data",
        first,
        "--checkpoint",
        tmp_path / "saved",
    )
    expected = [re.findall(r"^(?:test|training) .*", text, re.MULTILINE) for text in run_all(train)]
    table(second, two_signals(50, 1), order)
    owners = [first, first, "the data of the checkpoint's model", f"worker 0's {first}"]
    for owner, text in zip(owners, run_all(refusal)):
        assert f"{second}: its header cannot be matched, because {owner} has none" in text
        assert "(--header ignore)" in text
    for figures, text in zip(expected, run_all(train, "--header", "ignore")):
        assert figures
        assert all(line in text for line in figures)


def test_a_finished_run_is_tested_from_a_read_only_directory(cluster, tmp_path):
    data, ckpt = table(tmp_path / "a.csv", two_signals(50, 0)), tmp_path / "ckpt"
    flags = [
        *LOGISTIC,
        "--data",
        data,
        "--test",
        data,
        "--checkpoint",
        ckpt,
        "--resume",
        "--epochs",
    ]
    expected = train(cluster, *flags, 1).partition("test ")[2]
    script = 'mount --bind -o ro "$0" "$0" && exec pskv-worker train "$@"'
    finished, unfinished = (
        subprocess.run(
            in_own_mounts(
                tmp_path / "unused", ["sh", "-c", script, ckpt, *map(str, flags), epochs]
            ),
            capture_output=True,
            text=True,
            timeout=60,
        )
        for epochs in "12"
    )
    assert (finished.returncode, finished.stdout.partition("test ")[2]) == (0, expected)
    assert "Read-only file system" in unfinished.stderr
    assert "epoch 2/2" not in unfinished.stdout


def test_y_is_the_label_unless_it_may_be_a_coordinate(cluster, tmp_path):
    flags = [*LOGISTIC, "--epochs", 1, "--data", tmp_path / "a.csv"]
    for text in ("x,y\n0.5,0\n1.5,1\n", "a,y,b\n0.5,0,1\n1.5,1,0\n"):
        write(tmp_path / "a.csv", text)
        assert 'label column "y"' in train(cluster, *flags)
    write(tmp_path / "a.csv", "x,y,clicked\n0.5,0,1\n1.5,1,0\n")
    assert "choose one with --label-column" in refusal(cluster, *flags)


def test_the_label_is_named_and_large_whole_numbers_are_features(cluster, tmp_path):
    seconds = 1_700_000_001 + 86_400 * np.arange(200)
    columns = {"time": seconds, "late": (seconds > seconds.mean()).astype(int)}
    data = table(tmp_path / "a.csv", columns, header=False)
    for model in (["--model", "softmax"], [*LOGISTIC, "--numeric-columns", 0]):
        output = train(cluster, *model, "--data", data, "--label-column", 1, "--lr", 0.1)
        assert "\nlabel column 1 (from 0" in output
        assert figure(output, "training accuracy") > 0.95


@pytest.mark.parametrize(
    ("top", "rows", "header"), [("", 250, True), ("0", 30_000, True), ("", 250, False)]
)
def test_a_price_that_is_empty_or_whole_at_the_top_is_numeric(cluster, tmp_path, top, rows, header):
    def prices(count, seed, above):
        rng = np.random.default_rng(seed)
        price = rng.uniform(0, 100, count).round(4)
        return {
            "label": [0] * above + list((price > 50).astype(int)),
            "shop": rng.integers(3, size=above + count),
            "tag": ["NA"] * above
            + list(rng.choice(["red", "blue", "1.5"], count, p=[0.5, 0.4, 0.1])),
            "price": [top] * above + list(price),
        }

    data = table(tmp_path / "a.csv", prices(3000, 0, rows), header=header)
    test = table(tmp_path / "b.csv", prices(500, 1, 0), header=header)
    flags = [*LOGISTIC, "--data", data, "--test", test, "--epochs", 3]
    output = train(cluster, *flags, workers=3)
    assert ('numeric features "price"\n' if header else "numeric features 3\n") in output
    assert figure(output, "test AUC") > 0.99


def test_workers_whose_own_files_begin_differently_agree_on_the_numeric_columns(cluster, tmp_path):
    data = two_signals(300, 0)
    table(tmp_path / "0.csv", {**data, "a": data["a"].round(), "b": data["b"].round()})
    table(tmp_path / "1.csv", two_signals(300, 1))
    job = with_own_files(cluster, tmp_path, *LOGISTIC, "--epochs", 1)
    assert 'numeric features "a" "b"\n' in job["worker 0"].stdout


def test_late_prices_that_cannot_be_read_are_an_error(cluster, tmp_path):
    data = write(tmp_path / "a.csv", "label,price\n" + "0,\n" * 250 + "1,$9.50\n" * 9)
    assert ':252: column "price": expected a number' in refusal(cluster, *LOGISTIC, "--data", data)


def many_fields(count, seed):
    """39 long-tailed fields with noisy labels, as in click logs."""
    sizes = np.geomspace(2, 50_000, 39).astype(int)
    truth, rng = np.random.default_rng(0), np.random.default_rng(seed)
    x = (rng.zipf(1.4, (count, 39)) - 1) % sizes
    logits = sum(truth.normal(0, 0.25, size)[x[:, i]] for i, size in enumerate(sizes))
    return np.c_[rng.random(count) < sigmoid(logits - logits.mean() - 1.3), x]


@pytest.mark.parametrize("model", ["logistic", "fm"])
@pytest.mark.parametrize(
    ("rows", "workers"),
    [
        (1500, 0),
        pytest.param(1500, 3, marks=pytest.mark.slow),
        pytest.param(20_000, 0, marks=pytest.mark.slow),
    ],
)
def test_the_defaults_beat_the_base_rate_on_39_fields(cluster, tmp_path, model, rows, workers):
    data = many_fields(rows + 4000, 1)
    np.savetxt(tmp_path / "a.tsv", data[4000:], "%d", "\t")
    np.savetxt(tmp_path / "b.tsv", data[:4000], "%d", "\t")
    flags = ["--model", model, "--data", tmp_path / "a.tsv", "--test", tmp_path / "b.tsv"]
    rate = data[:4000, 0].mean()
    base = -rate * np.log(rate) - (1 - rate) * np.log(1 - rate)
    assert figure(train(cluster, *flags, workers=workers), "test log loss") < base - 0.02


@pytest.mark.sanitize
def test_clean_labels_keep_their_epochs(cluster, tmp_path):
    x = np.random.default_rng(0).integers(4, size=(2000, 20))
    np.savetxt(tmp_path / "a.csv", np.c_[x[:, 0] > 1, x], "%d", ",")
    output = train(cluster, *LOGISTIC, "--data", tmp_path / "a.csv")
    assert "epoch 32/32 " in output  # 500 updates
    assert figure(output, "training accuracy") == 1


@pytest.mark.slow
def test_the_defaults_learn_pairs_that_no_shard_shows_by_itself(cluster, tmp_path):
    rng = np.random.default_rng(0)
    users, items = rng.normal(size=(300, 3)), rng.normal(size=(200, 3))
    user, item = rng.integers(300, size=35_000), rng.integers(200, size=35_000)
    likes = rng.random(35_000) < sigmoid(1.5 * (users[user] * items[item]).sum(1))
    data = np.c_[likes, user, item]
    for name, rows in {"test": data[:5000], **dict(enumerate(np.split(data[5000:], 4)))}.items():
        np.savetxt(tmp_path / f"{name}.csv", rows, "%d", ",")
    flags = ["--model", "fm", "--test", tmp_path / "test.csv"]
    shared = train(cluster, *flags, "--data", tmp_path / "?.csv", workers=4)
    own = with_own_files(cluster, tmp_path, *flags, workers=4)["worker 0"].stdout
    assert max(figure(output, "test log loss") for output in (shared, own)) < 0.55


def test_large_values_in_libsvm_do_not_throw_the_default_rate(cluster, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 2000, (1500, 2))
    labels = rng.random(1500) < sigmoid((x[:, 0] - x[:, 1]) / 500)
    text = "".join(f"{y:d} 1:{a:.0f} 2:{b:.0f}\n" for y, (a, b) in zip(labels.tolist(), x))
    output = train(cluster, *LOGISTIC, "--data", write(tmp_path / "a.svm", text))
    assert figure(output, "training log loss") < 0.55
    outlier = write(tmp_path / "b.svm", "0 1:1\n1 2:1\n" * 750 + "1 3:1e9\n")
    output = train(cluster, *LOGISTIC, "--data", outlier, "--epochs", 20)
    assert figure(output, "training log loss") < 0.2


def test_a_column_of_rare_categories_draws_no_note_on_spelling(cluster, tmp_path):
    rng = np.random.default_rng(0)
    data = np.c_[rng.integers(2, size=4000), rng.zipf(1.2, (4000, 15)) % 100_000, range(4000)]
    for count in (50, 2000):
        np.savetxt(tmp_path / "a.tsv", data[:count], "%d", "\t")
        np.savetxt(tmp_path / "b.tsv", data[-count:], "%d", "\t")
        flags = ["--data", tmp_path / "a.tsv", "--test", tmp_path / "b.tsv", "--epochs", 1]
        job = cluster.alone(["pskv-worker", "train", "--kv-store", "local", *LOGISTIC, *flags])
        job.finish(quiet=False)
        assert job.stderr == ""


def predict(cluster, tmp_path, data, name, text, **job):
    flags = [*LOGISTIC, "--data", data, "--test", write(tmp_path / name, text), "--epochs", 20]
    output = train(cluster, *flags, "--predictions", tmp_path / "p", **job)
    return np.loadtxt(tmp_path / "p"), output


@pytest.mark.sanitize
def test_predictions_for_csv_need_no_labels(cluster, tmp_path):
    data = write(tmp_path / "a.csv", "town,label,x\n" + "a,0,0.5\nb,1,1.5\n" * 20)
    expected, _ = predict(cluster, tmp_path, data, "b.csv", "town,label,x\nb,1,2\na,0,1\nb,0,0\n")
    assert len(set(expected)) == 3
    for text in (
        "id,x,town\n1,2,b\n2,1,a\n3,0,b\n",
        "b,2\na,1\nb,0\n",
        "town,label,x\nb,,2\na,?,1\nb,,0\n",
    ):
        found, output = predict(cluster, tmp_path, data, "b.csv", text)
        assert_array_equal(found, expected)
        assert output.endswith("3 of 3 test examples have no label, and are only predicted\n")
    _, output = predict(cluster, tmp_path, data, "b.csv", "town,label,x\nb,1,2\na,0,1\nb,,0\n")
    loss = -np.log([expected[0], 1 - expected[1]]).mean()
    assert figure(output, "test log loss") == pytest.approx(loss, abs=1e-4)

    flags = [*LOGISTIC, "--data", data, "--test", tmp_path / "test"]
    write(tmp_path / "test/0.csv", "town,x\nb,2\n")
    assert "ask for --predictions" in refusal(cluster, *flags)
    write(tmp_path / "test/1.csv", "town,label,x\nb,1,2\n")
    assert "it has labels, unlike" in refusal(cluster, *flags, "--predictions", tmp_path / "p")


@pytest.mark.sanitize
def test_predictions_for_libsvm_need_no_labels_and_nan_is_an_absent_feature(cluster, tmp_path):
    data = write(tmp_path / "a.svm", "0 1:1 2:nan\n1 1:0.5 2:1\n" * 20)
    clean = write(tmp_path / "clean.svm", "0 1:1 9:000\n1 1:0.5 2:1\n" * 20)
    for rows in (["1:2 2:1", "2:3", "1:1"], ["1:2 2:1", "1:0.5", "1:1 2:nan"]):
        labelled = "".join(f"0 {row.removesuffix(' 2:nan')}\n" for row in rows)
        expected, _ = predict(cluster, tmp_path, clean, "b.svm", labelled, workers=2)
        found, _ = predict(cluster, tmp_path, data, "b.txt", "\n".join(rows), workers=2)
        assert_array_equal(found, expected)
    unclear = write(tmp_path / "b.svm", "0:1 2:1\n1:1 2:1\n")
    flags = [*LOGISTIC, "--data", data, "--test", unclear, "--predictions", tmp_path / "p"]
    assert "begin with label:weight or with a feature" in refusal(cluster, *flags)


def test_other_dialects_are_read_or_named(cluster, tmp_path):
    ratings = write(tmp_path / "r.dat", "".join(f"{i % 2}::{i}::{i % 2}\n" for i in range(20)))
    ffm = write(tmp_path / "f.txt", "".join(f"{i % 2} 0:{i}:1 1:{i + 50}:0.5\n" for i in range(20)))
    for model in ("fm", "softmax"):
        flags = ["--model", model, "--epochs", 30, "--lr", 0.1, "--data"]
        assert "--delimiter" in refusal(cluster, *flags, ratings)
        assert (
            figure(train(cluster, *flags, ratings, "--delimiter", "::"), "training accuracy") == 1
        )
        assert "is libffm" in refusal(cluster, *flags, ffm)


def resume_stored(cluster, tmp_path, model, *more, run=train):
    """The checkpoints are from the middle of the first epoch. The data has a _SUCCESS file, and a
    price whose fractions come late. The expected results are those of the runs that saved them."""
    if not (tmp_path / "ckpt").exists():
        shutil.copytree(STORED / model, tmp_path / "ckpt/checkpoint-00000001")
    flags = ["--model", model, "--data", STORED / "parts", "--test", STORED / "test.csv"]
    flags += ["--epochs", 2, "--batch-size", 30, "--checkpoint", tmp_path / "ckpt", "--resume"]
    return run(cluster, *flags, *more)


@pytest.mark.parametrize("flags", [("fm", "--factors", 2), ("softmax", "--ignore-columns", "town")])
def test_a_stored_checkpoint_without_names_draws_a_note_until_it_is_saved(cluster, tmp_path, flags):
    note = "the checkpoint names no columns or classes"
    assert note in resume_stored(cluster, tmp_path, *flags, run=notes)
    assert note not in resume_stored(cluster, tmp_path, *flags, run=notes)


@pytest.mark.sanitize
def test_a_stored_sparse_checkpoint_resumes_and_predicts(cluster, tmp_path):
    for place in ("7, in epoch 1", "18, before epoch 3"):
        output = resume_stored(
            cluster, tmp_path, "fm", "--factors", 2, "--predictions", tmp_path / "p"
        )
        assert f"resumed after step {place}" in output
        assert_allclose(np.loadtxt(tmp_path / "p"), np.loadtxt(STORED / "predictions.txt"), 1e-5)


@pytest.mark.sanitize
def test_a_stored_dense_checkpoint_resumes(cluster, tmp_path):
    output = resume_stored(cluster, tmp_path, "softmax", "--ignore-columns", "town", "--lr", 0.1)
    assert "resumed after step 7, in epoch 1" in output
    assert figure(output, "test loss") == pytest.approx(0.5435, abs=1e-4)

"""Features that would lose their meaning: categories spelt otherwise, and numbers that round."""

import re

import numpy as np
import pytest

import pskv
from data_files import write
from training import refusal, train

LOGISTIC = ["--model", "logistic", "--epochs", 1]
NUMERIC = [["--model", "softmax", "--epochs", 1], [*LOGISTIC, "--numeric-columns", "x"]]


def table(path, columns):
    count = len(next(iter(columns.values())))
    rows = zip(np.arange(count) % 2, *columns.values())
    return write(path, "\n".join(",".join(map(str, row)) for row in [["label", *columns], *rows]))


def noted_columns(cluster, tmp_path, data, test, workers=2):
    files = ["--data", table(tmp_path / "a.csv", data), "--test", table(tmp_path / "b.csv", test)]
    command = ["pskv-worker", "train", *LOGISTIC, *files, "--batch-size", 4096]
    job = cluster.start(command, workers=workers)
    job.finish(quiet=False)
    return [re.search(r'column "(\w+)": .* spelt the same', s)[1] for s in job.stderr.splitlines()]


def ordinary(count, seed):
    """Columns of every cardinality; only `clock` never repeats a category."""
    rng = np.random.default_rng(seed)
    columns = {f"even{size}": rng.integers(size, size=count) for size in (3, 4000, 30_000)}
    columns |= {f"tail{a}": rng.zipf(1 + a / 10, count) for a in (1, 3)}
    return columns | {"clock": seed * 10**6 + np.arange(count)}


@pytest.mark.sanitize
def test_a_column_of_any_cardinality_that_is_spelt_otherwise_draws_a_note(cluster, tmp_path):
    data, test = ordinary(50_000, 0), ordinary(3000, 1)
    assert noted_columns(cluster, tmp_path, data, test) == []
    padded = {name: [f"0{value}" for value in column] for name, column in test.items()}
    assert noted_columns(cluster, tmp_path, data, padded) == list(data)[:-1]


def test_the_last_of_many_columns_draws_a_note_and_chance_draws_none(cluster, tmp_path):
    rng = np.random.default_rng(0)
    columns = {f"c{i}": rng.zipf(1.05 + i / 1000, 340) for i in range(1000)}
    data = {name: column[:300] for name, column in columns.items()}
    test = {name: column[300:] for name, column in columns.items()}
    test["c999"] = -test["c999"]
    assert noted_columns(cluster, tmp_path, data, test) == ["c999"]


def test_drift_that_halves_the_known_categories_draws_no_note(cluster, tmp_path):
    row = np.arange(2000)
    data, test = np.where(row < 1800, row % 10, row), np.where(row < 760, row % 10, -row)
    assert noted_columns(cluster, tmp_path, {"site": data}, {"site": test}) == []


def test_new_ids_in_a_few_examples_draw_no_note(cluster, tmp_path):
    """Most examples have one placeholder, and the others a session that no other file has."""

    def sessions(count, first):
        row = np.arange(count)
        return {f"c{i}": np.where(row % 5 < 2, first + row // 5, -1) for i in range(4)}

    assert noted_columns(cluster, tmp_path, sessions(50_000, 0), sessions(5000, 10**6)) == []


@pytest.mark.sanitize
@pytest.mark.parametrize("model", NUMERIC, ids=["dense", "sparse"])
def test_a_column_that_rounding_wipes_out_is_refused(cluster, tmp_path, model):
    steps = np.random.default_rng(0).permutation(60)
    for values, span in [
        (1_700_000_000 + steps, "1700000000 to 1700000059"),
        (-1_700_000_040 - steps, "-1700000099 to -1700000040"),
        ([f"47.600000{step:02}" for step in steps], "47.6 to 47.60000059"),
    ]:
        data = table(tmp_path / "a.csv", {"other": steps, "x": values})
        message = refusal(cluster, *model, "--data", data)
        assert (
            f'column "x": float32 can hardly tell its values apart, which go from {span}:'
            in message
        )
    train(cluster, *model[:4], "--data", data, "--ignore-columns", "x")
    for values in [
        [1_700_000_001] * 60,
        ["0.1", "0.10", "", "1e-1"] * 15,
        [0.3, 0.1 + 0.2] * 30,
        [1, 1.0000001, "true"] * 20,
        2**24 + 2 * (steps % 3),
        1_700_000_000 + 100 * steps,
        [""] * 60,
    ]:
        train(cluster, *model, "--data", table(data, {"x": values}), "--header", "yes")


def test_rounding_is_judged_by_all_workers_files_together(cluster, tmp_path):
    script = 'exec pskv-worker train --data "$0/$DMLC_WORKER_ID.csv" "$@"'
    command = ["sh", "-c", script, tmp_path, *NUMERIC[0], "--num-parts", 1, "--part-index", 0]
    for first, second, refused in [([0, 0], [9, 9], True), ([0, 9], [86_400, 86_409], False)]:
        for rank, seconds in enumerate([first, second]):
            table(tmp_path / f"{rank}.csv", {"x": 1_700_000_000 + np.array(seconds)})
        job = cluster.start(command, workers=2).wait()
        assert ("float32 can hardly" in job.stderr) == refused == bool(job["worker 0"].status)


def test_a_checkpoint_resumes_whatever_rounding_does_to_the_data(cluster, tmp_path):
    data = table(tmp_path / "a.csv", {"x": 1_700_000_000 + 1000 * np.arange(20)})
    flags = [*NUMERIC[0], "--data", data, "--checkpoint", tmp_path / "ckpt", "--resume"]
    train(cluster, *flags)
    table(data, {"x": 1_700_000_000 + np.arange(20)})
    assert "epoch 2/2" in train(cluster, *flags, "--epochs", 2)


def test_a_fraction_that_float32_drops_still_makes_a_column_numeric(cluster, tmp_path):
    times = 1_700_000_000.25 + 1000 * np.arange(50)
    data = table(tmp_path / "a.csv", {"time": times, "id": [f"1.{i}e17" for i in range(50)]})
    assert 'categorical features "id"\nnumeric features "time"\n' in train(
        cluster, *LOGISTIC, "--data", data
    )
    with pytest.raises(pskv.DataError, match=r'column "time": .* has a fraction.*numeric_columns='):
        list(pskv.Reader(data, hash_columns=True).batches(9))

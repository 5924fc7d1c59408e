"""The Python layer on a one-process store: arrays, keys, errors and tickets."""

import array
import concurrent.futures
import gc
import os
import pickle
import re
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pskv
from harness import wait_until

pytestmark = pytest.mark.sanitize

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def kv():
    with pskv.create("local") as kv:
        kv.init("w", np.zeros_like(MATRIX))
        yield kv


def read_only():
    value = MATRIX.copy()
    value.flags.writeable = False
    return value


def unaligned():
    value = np.frombuffer(bytearray(25), np.float32, offset=1).reshape(2, 3)
    value[:] = MATRIX
    return value


# MATRIX in other arrangements, and why each cannot be written to.
AWKWARD = [
    (np.asfortranarray(MATRIX), "row-major"),
    (MATRIX.repeat(2, axis=1)[:, ::2], "contiguous"),
    (MATRIX[::-1].copy()[::-1], "contiguous"),
    (MATRIX.astype(MATRIX.dtype.newbyteorder()), "byte order"),
    (read_only(), "writable"),
    (unaligned(), "aligned"),
]


@pytest.mark.parametrize(("value", "complaint"), AWKWARD)
def test_an_awkward_array_is_converted_as_a_value_and_refused_as_out(kv, value, complaint):
    kv.init("v", value)
    assert_array_equal(kv.pull("v"), MATRIX)
    assert_array_equal(kv.pushpull_async("w", value).wait(), MATRIX)
    with pytest.raises(pskv.ArgumentError, match=f'"w": out must be.*{complaint}'):
        kv.pull("w", out=value)


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (MATRIX.reshape(3, 2), r"shape \(2, 3\), but .* \(3, 2\)"),
        (MATRIX.reshape(6), r"\(6,\)"),
        (MATRIX.reshape(1, 2, 3), r"\(1, 2, 3\)"),
        (MATRIX.astype(np.float64), "dtype float32, but .* float64"),
        (MATRIX.view(np.int32), "int32"),
        (MATRIX.astype(ml_dtypes.bfloat16), "bfloat16"),
    ],
)
def test_a_wrong_shape_or_dtype_refuses_the_whole_call(kv, wrong, complaint):
    kv.init("v", MATRIX)
    with pytest.raises(pskv.MismatchError, match=complaint):
        kv.push(["v", "w"], [MATRIX, wrong])
    with pytest.raises(pskv.MismatchError, match=complaint):
        kv.pushpull("w", MATRIX, out=wrong.copy())
    assert kv.version(["v", "w"]) == [0, 0]


def test_dtypes_of_one_size_are_told_apart(kv):
    kv.init(["half", "int"], [np.zeros(2, np.float16), np.zeros(2, np.int64)])
    with pytest.raises(pskv.MismatchError):
        kv.push("half", np.zeros(2, ml_dtypes.bfloat16))
    for dtype in (np.uint64, np.float64, "datetime64[s]", object):
        with pytest.raises(pskv.MismatchError):
            kv.push("int", np.zeros(2, dtype))
    assert_array_equal(kv.pushpull("int", np.ones(2, np.longlong)), 1)


def test_python_numbers_take_the_keys_dtype_if_they_fit(kv):
    kv.init(["f", "i"], [np.float32(0), np.int32(0)])
    assert kv.pushpull(["f", "i"], [0.5, 7]) == [0.5, 7]
    assert_array_equal(kv.pushpull("w", MATRIX.tolist()), MATRIX)
    for unfit in (0.5, 2**40, float("nan"), "7", None):
        with pytest.raises(pskv.MismatchError, match="int32"):
            kv.push("i", unfit)


def test_out_is_filled_in_place_and_returned(kv):
    value = MATRIX.copy()
    assert kv.pushpull("w", value, out=value) is value
    rows = np.zeros((2, 2, 3), np.float32)
    kv.init("v", -MATRIX)
    kv.pull(["w", "v"], out=rows)
    assert_array_equal(rows, [MATRIX, -MATRIX])
    kv.init("flat", array.array("d", [1, 2]))
    buffer = array.array("d", [0, 0])
    kv.pull("flat", out=buffer)
    assert buffer.tolist() == [1, 2]


def test_an_integer_key_is_its_decimal_name(kv):
    kv.init([3, np.int64(-4), 2**70], [1.0, 2.0, 3.0])
    assert kv.pull(("3", "-4", str(2**70))) == [1, 2, 3]
    assert kv.pull(np.array([3, -4])) == [1, 2]
    assert kv.pull([]) == kv.pushpull_async([], []).wait() == []


OVERLAPPING = np.zeros(9, np.float32)
MISUSES = [
    (lambda kv: kv.pull(1.0), "str or an int, not float"),
    (lambda kv: kv.pull(True), "not bool"),
    (lambda kv: kv.pull(b"w"), "not bytes"),
    (lambda kv: kv.pull(np.array(1.5)), "not ndarray"),
    (lambda kv: kv.pull({"w"}), "no order"),
    (lambda kv: kv.pull("w\0x"), "NUL"),
    (lambda kv: kv.pull("\udc80"), "Unicode"),
    (lambda kv: kv.init("", 0.0), "needs a name"),
    (lambda kv: kv.init("k" * 512, 0.0), "511"),
    (lambda kv: kv.init("v", np.zeros(2, np.uint8)), "uint8.*float32"),
    (lambda kv: kv.init("v", np.zeros((1,) * 17)), "17 dimensions"),
    (lambda kv: kv.init("v", 0.0, reduce="average"), "sum, mean"),
    (lambda kv: kv.init("v", 0.0, mode="stale"), "staleness"),
    (lambda kv: kv.init("v", 0.0, mode="sync", staleness=1), "staleness"),
    (lambda kv: kv.init("v", 0, optimizer=pskv.SGD()), "int64"),
    (lambda kv: kv.push(["w"], [MATRIX, MATRIX]), "1 keys but 2 values"),
    (lambda kv: kv.push(["w"], 1.0), "list of values"),
    (lambda kv: kv.push("w", np.ma.masked_less(MATRIX, 1)), "masked"),
    (lambda kv: kv.push("w", MATRIX, priority=2**31), "priority"),
    (lambda kv: kv.push("w", MATRIX, priority=0.5), "priority"),
    (lambda kv: kv.push("w", MATRIX, weight="3"), "weight"),
    (lambda kv: kv.pull("w", out=MATRIX.tolist()), "out must be an array"),
    (
        lambda kv: kv.pushpull("w", OVERLAPPING[:6].reshape(2, 3), OVERLAPPING[3:].reshape(2, 3)),
        "overlaps",
    ),
    (lambda kv: kv.allgather("text"), "bytes"),
    (lambda kv: pickle.dumps(kv), "another process"),
]


@pytest.mark.parametrize(("misuse", "complaint"), MISUSES, ids=[each[1] for each in MISUSES])
def test_misuse_is_an_argument_error(kv, misuse, complaint):
    with pytest.raises(pskv.ArgumentError, match=complaint):
        misuse(kv)
    assert_array_equal(kv.pushpull("w", MATRIX), MATRIX)


def test_errors_are_also_the_builtin_ones_and_read_cleanly(kv):
    with pytest.raises(KeyError) as caught:
        kv.pull("nothing")
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, pskv.NoKeyError)
    assert str(error) == error.args[0]


def test_every_status_of_the_header_has_a_class_of_its_own():
    header = (Path(__file__).parents[3] / "worker/include/pskv.h").read_text()
    statuses = re.findall(r"PSKV_ERR_\w+ = (\d+),? +/\* (fatal)?", header)
    errors = [pskv._errors.from_status(int(number), b"") for number, _ in statuses]
    assert len({type(error) for error in errors} - {pskv.Error}) == header.count("    PSKV_ERR_")
    for error, (_, fatal) in zip(errors, statuses):
        assert isinstance(error, pskv.FatalError) == bool(fatal)
        assert type(error).__name__ in pskv.__all__


def test_bfloat16_without_ml_dtypes_says_what_to_install(cluster):
    job = cluster.start("""
        import os, sys
        import numpy as np
        import pskv
        with pskv.create() as kv:
            if kv.rank == 0:
                import ml_dtypes
                kv.init("w", np.ones(2, ml_dtypes.bfloat16))
            assert ("ml_dtypes" in sys.modules) == (kv.rank == 0)
            kv.barrier()
            if kv.rank == 1:
                sys.modules["ml_dtypes"] = None
                kv.pull("w")
    """)
    assert "install ml_dtypes" in job.wait()["worker 1"].stderr


def test_a_ticket_repeats_its_outcome_to_every_thread(kv):
    kv.init("big", np.zeros(1_000_000), optimizer=pskv.SGD(lr=1))
    ticket = kv.pushpull_async("big", np.ones(1_000_000))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(ticket.wait, [None, 60, None, float("inf")]))
    assert all(result is results[0] for result in results)
    assert_array_equal(results[0], -1)

    failed = kv.pushpull_async("big", np.full(1_000_000, np.nan))
    wait_until(failed.done, "the ticket")
    for _ in range(2):
        with pytest.raises(pskv.NonFiniteError) as caught:
            failed.wait()
        assert_array_equal(caught.value.result, -1)


def test_a_dropped_ticket_keeps_its_arrays_until_it_is_done_and_no_longer(cluster):
    flags = cluster.flags

    def worker(kv):
        kv.init("w", np.zeros(1000), optimizer=pskv.Add())
        if kv.rank == 1:
            flags.wait("dropped")
        outs = []
        for _ in range(50):
            out = np.empty(1000)
            outs.append(weakref.ref(out))
            kv.pushpull_async("w", np.ones(1000), out=out)
        del out
        if kv.rank == 0:
            gc.collect()
            assert all(out() is not None for out in outs)
            flags.set("dropped")
        assert_array_equal(kv.pull("w"), 100)
        wait_until(lambda: kv.pull("w").all() and all(out() is None for out in outs), "release")

    cluster.run(worker)


def test_a_dropped_tickets_failure_is_a_warning(kv):
    kv.init("v", 0.0, optimizer=pskv.SGD())
    with pytest.warns(RuntimeWarning, match='dropped.*"v"'):
        kv.pushpull_async("v", np.nan)
        kv.barrier()


def test_a_one_process_store_lives_as_long_as_its_tickets_and_no_longer():
    def descriptors():
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    before = descriptors()
    kv = pskv.create("local")
    kv.init("w", np.zeros(1_000_000))
    value = np.ones(1_000_000)
    borrowed = weakref.ref(value)
    ticket = kv.pushpull_async("w", value)
    kv.push_async("w", value)
    del kv, value
    assert_array_equal(ticket.wait(), 1)
    del ticket
    assert borrowed() is None
    assert descriptors() == before

"""A nested dict of arrays under one name."""

import collections
import types

import numpy as np
import pytest
from numpy.testing import assert_equal

import pskv

Moments = collections.namedtuple("Moments", "mean count")


def model(x):
    layer = {"kernel": np.full((2, 3), x, np.float32), "bias": np.full(3, 2.0 * x)}
    others = [np.full(1, 3.0 * x), (np.full((), 4.0 * x), None)]
    return {"dense": layer, "others": others, 7: Moments(np.full(2, 5.0 * x), {})}


def backwards(node):
    return {k: backwards(node[k]) for k in reversed(node)} if isinstance(node, dict) else node


@pytest.fixture
def kv():
    with pskv.create("local") as store:
        yield store


@pytest.mark.sanitize
def test_workers_agree_whatever_the_order_of_their_dicts(cluster):
    mine = [model(1), backwards(model(4))]
    for each in mine:
        each[7] = tuple(each[7])

    def worker(kv):
        kv.init("m", mine[kv.rank], reduce="mean")
        first = kv.pull("m")
        mean = kv.pushpull("m", mine[1 - kv.rank], weight=1 + kv.rank)
        return first, mean, kv.pull(["m/dense/bias", "m/others/1/0", "m/7/0"])

    for first, mean, by_key in cluster.run(worker, workers=2, servers=2):
        assert_equal(first, model(1))
        assert_equal(mean, model(2))
        assert_equal(by_key, [[4, 4, 4], 8, [10, 10]])


def test_the_same_containers_come_back(kv):
    given = model(1)
    given["more"] = collections.defaultdict(list, a=types.MappingProxyType({"b": np.ones(1)}))
    kv.init("m", given)
    for result in kv.pull("m"), kv.pushpull_async("m", given).wait():
        assert repr(result) == repr(given)
        assert result["dense"] is not given["dense"]
    assert kv.pull("m/7/mean").tolist() == [5, 5]


def test_out_optimizers_and_versions(kv):
    kv.init("m", model(0), optimizer=pskv.SGD(lr=1))
    kv.push("m", model(1))
    kv.set_lr(2, "m")
    out = backwards(model(9))
    assert kv.pushpull("m", model(1), out=out) is out
    assert_equal(out, model(-3))
    kv.set_optimizer(pskv.Add(), ["m"])
    kv.push_async("m", model(10)).wait()
    kv.init("m", model(0), optimizer=pskv.SGD(lr=1))
    assert_equal(kv.pull_async("m").wait(), model(7))
    assert (kv.version("m"), kv.version(["m"])) == (3, [3])


def test_another_structure_is_refused_by_name_and_nothing_is_pushed(kv):
    ones = np.ones(2)
    kv.init("m", {"a": ones, "b": [ones]})
    kv.init("plain", ones)
    extra, renamed = {"a": ones, "b": [ones, ones]}, {"a": ones, "c": [ones]}
    for call, kind, complaint in [
        (lambda: kv.push("m", extra), pskv.MismatchError, 'value also has "m/b/1"'),
        (lambda: kv.push("m", renamed), pskv.MismatchError, 'value lacks "m/b/0"'),
        (lambda: kv.push("m", {"a": None, "b": [ones]}), pskv.MismatchError, 'lacks "m/a"'),
        (lambda: kv.push("m", {"a": ones, "b": [ones[:1]]}), pskv.MismatchError, '"m/b/0".*shape'),
        (lambda: kv.pull("m", out=renamed), pskv.MismatchError, 'out lacks "m/b/0"'),
        (lambda: kv.init("m", extra), pskv.MismatchError, 'also has "m/b/1"'),
        (lambda: kv.push("m", ones), pskv.MismatchError, "is a nested dict"),
        (lambda: kv.init("m", ones), pskv.MismatchError, "is a nested dict"),
        (lambda: kv.pull(["m", "plain"]), pskv.MismatchError, "call of its own"),
        (lambda: kv.describe("m"), pskv.MismatchError, 'such as "m/a"'),
        (lambda: kv.init("plain", extra), pskv.MismatchError, "is no nested dict"),
        (lambda: kv.push("plain", extra), pskv.MismatchError, '"plain"'),
        (lambda: kv.push("n", extra), pskv.NoKeyError, '"n"'),
        (lambda: kv.push(["plain"], {0: ones}), pskv.ArgumentError, "under one name"),
        (lambda: kv.init("n", {"a/b": ones, "a": {"b": ones}}), pskv.ArgumentError, '"n/a/b"'),
        (lambda: kv.init("n", {"a": {0.5: ones}}), pskv.ArgumentError, '"n/a".*not float'),
        (lambda: kv.init("n", {"a": {}}), pskv.ArgumentError, "no array"),
        (lambda: kv.init("n", {"a": "relu"}), pskv.ArgumentError, '"n/a" cannot have dtype'),
        (lambda: kv.pull("n"), pskv.NoKeyError, '"n"'),
    ]:
        with pytest.raises(kind, match=complaint):
            call()
    assert kv.version(["m/a", "m/b/0", "plain"]) == [0, 0, 0]


@pytest.mark.parametrize("rank_with_more", [0, 1])
def test_workers_whose_structures_differ_fail_by_name(cluster, rank_with_more):
    def worker(kv):
        mine = dict.fromkeys("ab" if kv.rank == rank_with_more else "a", np.ones(2))
        kv.init("m", mine)
        for _ in range(2):
            kv.pushpull("m", mine)

    job = cluster.start(worker)
    job.wait()
    for name in job.workers:
        assert job[name].status != 0
        assert 'key "m/b"' in job[name].stderr

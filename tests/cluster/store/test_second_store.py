"""A worker joins its job once. Another try fails at once, says why, and harms nothing."""

import os

import pytest

import pskv

# Bounds the wait for a scheduler that has left, should the refusal not come.
PATIENT = {"PSKV_JOIN_TIMEOUT": 20}


def test_reopening_under_the_launcher_names_the_close(cluster):
    def worker(kv):
        kv.close()
        with pytest.raises(pskv.RefusedError, match="has already closed its store"):
            pskv.create()

    cluster.launch(worker, env=PATIENT).finish()


@pytest.mark.sanitize
@pytest.mark.parametrize("env", [{}, {"PSKV_MAX_RESTARTS": 1}], ids=["plain", "with restarts"])
def test_a_second_store_is_refused_and_the_first_goes_on(cluster, env):
    def worker(kv):
        kv.init("w", 0.0)
        for settings in [{}, {"DMLC_WORKER_ID": None}]:
            with pytest.raises(pskv.RefusedError, match="this process already has a store open"):
                pskv.create("dist_async", settings=settings)
        if (child := os.fork()) == 0:
            try:
                pskv.create()
            except pskv.RefusedError as error:
                os._exit("parent already has a store open" not in str(error))
            os._exit(2)
        with pskv.attach() as observer:
            return os.waitpid(child, 0)[1], kv.pushpull("w", 1.0), observer.pull("w")

    assert cluster.run(worker, env=env) == [(0, 2, 2)] * 2


def test_by_hand_a_process_may_join_the_next_job_at_the_same_address(cluster):
    job = cluster.prepare([], workers=1)
    for _ in range(2):
        job.start("scheduler")
        job.start("server 0")
        with pskv.create(settings=job.env) as kv:
            kv.init("w", 0.0, optimizer=pskv.Add())
            assert kv.pushpull("w", 1.0) == 1
        job.finish()

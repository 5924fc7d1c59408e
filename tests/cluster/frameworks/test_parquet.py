"""Parquet. The checks are in torch_jobs/parquet.py, run by the Python that has pyarrow."""

import re

import pytest

from frameworks import DOCS, ENV, frameworks_command
from harness import LONG_JOB_S
from test_torch import JOBS

pytestmark = pytest.mark.slow


def output(cluster, script, workers):
    job = cluster.start(frameworks_command(script), workers, 1, ENV)
    job.finish(timeout_s=LONG_JOB_S)
    return job["worker 0"].stdout


def test_checks(cluster):
    names = re.findall(r"(?m)^def (check_\w+)", (JOBS / "parquet.py").read_text())
    assert re.findall(r"(?m)^passed (\w+)", output(cluster, JOBS / "parquet.py", 1)) == names


def test_the_examples_in_the_manual(cluster, tmp_path):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (DOCS / "parquet.md").read_text())
    assert blocks
    (tmp_path / "manual.py").write_text("".join(blocks))
    output(cluster, tmp_path / "manual.py", 3)

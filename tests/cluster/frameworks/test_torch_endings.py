"""A job does not succeed with workers whose models differ. The cases are in torch_jobs/endings.py.

A case's name has its function, its kind of wrapper, and what else the job has.
"""

import json
import re

import pytest

from frameworks import ENV, torch_command
from harness import LONG_JOB_S
from test_torch import JOBS

pytestmark = pytest.mark.slow

ERROR = r"ends in worker (\d) with a model that lacks other workers' steps: (?:call its|end the)"
WARNING = r"UserWarning: .* ends in worker (\d) .*: resume from the checkpoint"

# The ranks that the error may name.
FAILING = {
    "uneven default": "0",
    "uneven on_servers": "0",
    "uneven local": "0",
    "empty_shard default": "1",
    "barrier default": "0",
    "barrier on_servers": "0",
    "barriers_with_equal_totals local": "1",
    "only_one_joins default": "0",
    "stops_while_one_joins_and_trains_on default": "0",
    "one_leaves_and_the_other_saves_on default": "0",
    "one_leaves_and_the_other_saves_on local": "0",
    "within_a_round local": "01",
    "saves_and_writes local": "0",
    "saves_and_evaluates local": "01",
    "saves_closes_and_writes local": "01",
    "restores_and_evaluates local": "01",
}
# The statuses, and the ranks that warn.
FINISHING = {
    "equal default": ([0, 0], ""),
    "equal local": ([0, 0], ""),
    "uneven on_servers async": ([0, 0], ""),
    "one_goes_on_alone default": ([0, 0], ""),
    "killed local min_workers": ([-9, 0], ""),
    "exits_with_3 default min_workers": ([3, 0], ""),
    "closes_and_exits_with_3 on_servers min_workers": ([3, 0], ""),
    "stops default": ([0, 0], ""),
    "stops_while_one_joins default": ([0, 0], "0"),
    "stops_while_one_joins_and_saves default": ([0, 0], "0"),
    "one_restores_the_best_at_the_end default": ([0, 0], ""),
    "one_restores_the_best_at_the_end local": ([0, 0], ""),
    "one_saves_at_the_end default": ([0, 0], ""),
    "one_saves_at_the_end_with_no_join default": ([0, 0], ""),
    "all_resume_what_one_saved default": ([0, 0], ""),
    "sums_before_the_join default": ([0, 0], ""),
    "stops_at_other_steps local": ([0, 0], "01"),
    "saves_uses_and_trains_on local": ([0, 0], "01"),
    "saves_and_joins local": ([0, 0], ""),
}


def outcomes(cluster, cases):
    """For each case, the workers' statuses, and their stderr as one text."""
    variables = {}
    for case in cases:
        env = {"PSKV_MIN_WORKERS": 1} if "min_workers" in case else {}
        job = cluster.prepare(["true"], 2, 1, env)
        job.start("scheduler")
        job.start("server 0")
        variables[case] = {name: str(value) for name, value in job.env.items()}
    driver = cluster.alone(torch_command(JOBS / "endings.py", json.dumps(variables)), ENV)
    assert driver["worker 0"].wait(LONG_JOB_S) == 0
    results = json.loads(driver["worker 0"].stdout).items()
    return {case: (statuses, "".join(errors)) for case, (statuses, errors) in results}


def test_only_models_that_differ_fail_the_job(cluster):
    wrong = {}
    for case, (statuses, stderr) in outcomes(cluster, [*FAILING, *FINISHING]).items():
        blamed, warned = set(re.findall(ERROR, stderr)), "".join(re.findall(WARNING, stderr))
        if case in FAILING:
            is_right = 1 in statuses and blamed and blamed <= set(FAILING[case])
        else:
            is_right = (statuses, warned) == FINISHING[case] and not blamed
        if not is_right:
            wrong[case] = statuses, stderr
    assert wrong == {}

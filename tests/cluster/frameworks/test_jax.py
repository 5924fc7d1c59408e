"""The JAX example trains as plain JAX does in one process."""

import pytest

from frameworks import DOCS, ENV, frameworks_command
from harness import LONG_JOB_S

pytestmark = pytest.mark.slow

EXAMPLE = DOCS / "examples/jax_mlp.py"
ON_THE_CPU = {**ENV, "JAX_PLATFORMS": "cpu"}
COMPARISON = """
import runpy, sys
import jax, numpy as np, optax, pskv

example = runpy.run_path(sys.argv[1])
inputs, targets = example["make_data"]()
with pskv.create("dist_sync") as kv:
    trained = example["train"](kv, inputs, targets)
    assert len(set(kv.allgather(np.concatenate(jax.tree.leaves(trained), axis=None)))) == 1

if kv.rank == 0:
    adam, params = optax.adam(0.02), example["make_params"](0)
    state = adam.init(params)

    @jax.jit
    def step(params, state, *batch):
        updates, state = adam.update(jax.grad(example["loss"])(params, *batch), state)
        return optax.apply_updates(params, updates), state

    # On three workers, 64 rows are uneven, and the last 2 leave one worker without any.
    assert len(inputs) % 64 == 2
    for start in 10 * [*range(0, len(inputs), 64)]:
        params, state = step(params, state, inputs[start:][:64], targets[start:][:64])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=1e-5), trained, params)
    print(f"loss {example['loss'](params, inputs, targets):.4f}")
"""


def test_the_example_alone_and_on_three_workers_with_uneven_data(cluster):
    job = cluster.start(frameworks_command("-c", COMPARISON, EXAMPLE), 3, 2, ON_THE_CPU)
    job.finish(timeout_s=LONG_JOB_S)
    plain = float(job["worker 0"].stdout.split()[-1])
    assert plain < 0.1  # the targets' variance is 0.7
    alone = cluster.alone(frameworks_command(EXAMPLE), ON_THE_CPU)["worker 0"]
    assert alone.wait(LONG_JOB_S) == 0
    assert float(alone.stdout.split()[-1]) == pytest.approx(plain, abs=2e-4)

"""A small network in JAX and optax, on as many workers as it is given.

python jax_mlp.py
pskv-launch -n 3 -s 2 python jax_mlp.py
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pskv

ROWS, BATCH_SIZE, EPOCHS = 514, 64, 10  # the batch is that of all workers together
OPTIMIZER = optax.adam(0.02)


def make_data() -> tuple[Any, Any]:
    inputs = np.random.default_rng(0).standard_normal((ROWS, 4), np.float32)
    return inputs, np.sin(inputs[:, 0]) + inputs[:, 1] * inputs[:, 2] / 2


def make_params(seed: int) -> Any:
    first, second = jax.random.split(jax.random.key(seed))
    return {
        "hidden": {"kernel": jax.random.normal(first, (4, 32)) / 2, "bias": jnp.zeros(32)},
        "output": {"kernel": jax.random.normal(second, (32,)) / 6, "bias": jnp.zeros(())},
    }


def loss(params: Any, inputs: Any, targets: Any) -> Any:
    hidden = jnp.tanh(inputs @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    errors = hidden @ params["output"]["kernel"] + params["output"]["bias"] - targets
    return jnp.sum(errors**2) / max(len(targets), 1)  # a worker may have no row


def update(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
    updates, state = OPTIMIZER.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def train(kv: pskv.Store, inputs: Any, targets: Any) -> Any:
    kv.init("params", make_params(seed=kv.rank))
    params = kv.pull("params")  # rank 0's, in every worker
    kv.init("grads", jax.tree.map(jnp.zeros_like, params), reduce="mean", saved=False)
    state = OPTIMIZER.init(params)
    gradient, step = jax.jit(jax.grad(loss)), jax.jit(update)

    for _ in range(EPOCHS):
        for start in range(0, ROWS, BATCH_SIZE):
            mine = slice(start + kv.rank, start + BATCH_SIZE, kv.num_workers)
            grads = gradient(params, inputs[mine], targets[mine])
            # A worker without rows takes part with weight 0, and so its optimizer stays in step.
            grads = kv.pushpull("grads", grads, weight=len(targets[mine]))
            params, state = step(params, state, grads)
    return params


if __name__ == "__main__":
    with pskv.create("dist_sync") as kv:
        data = make_data()
        print(f"worker {kv.rank}: loss {loss(train(kv, *data), *data):.4f}")

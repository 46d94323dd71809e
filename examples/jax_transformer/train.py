"""Trains a small character-level transformer with optax, and prints its loss as it goes.

Nothing here knows about Yonder. The same file runs on either backend:

    JAX_PLATFORMS=cpu python train.py
    YONDER_SERVER=host:7070 JAX_PLATFORMS=yonder,cpu python train.py
"""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

VOCABULARY = 256  # The text is read as bytes.
CONTEXT = 32
WIDTH = 64
HEADS = 4
LAYERS = 2
BATCH = 16

Params = dict[str, Any]

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))


def initial_params(rng: np.random.Generator) -> Params:
    def matrix(*shape: int) -> np.ndarray:
        return rng.normal(0, 0.02, shape).astype(np.float32)

    return {
        "embedding": matrix(VOCABULARY, WIDTH),
        "position": matrix(CONTEXT, WIDTH),
        # Stacked, for lax.scan.
        "layers": {
            "qkv": matrix(LAYERS, WIDTH, 3 * WIDTH),
            "attention_out": matrix(LAYERS, WIDTH, WIDTH),
            "up": matrix(LAYERS, WIDTH, 4 * WIDTH),
            "down": matrix(LAYERS, 4 * WIDTH, WIDTH),
        },
    }


def layer(x: jax.Array, params: Params) -> tuple[jax.Array, None]:
    qkv = (jax.nn.standardize(x) @ params["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1)
    attended = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=2), is_causal=True)
    x += attended.reshape(x.shape) @ params["attention_out"]
    return x + jax.nn.gelu(jax.nn.standardize(x) @ params["up"]) @ params["down"], None


def loss_of(params: Params, batch: jax.Array) -> jax.Array:
    x = params["embedding"][batch[:, :-1]] + params["position"]
    x, _ = jax.lax.scan(layer, x, params["layers"])
    logits = jax.nn.standardize(x) @ params["embedding"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(params: Params, state: Any, batch: jax.Array) -> tuple[Params, Any, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(params, batch)
    updates, state = OPTIMIZER.update(gradients, state, params)
    return optax.apply_updates(params, updates), state, loss


def batches(text: bytes, rng: np.random.Generator) -> Iterator[np.ndarray]:
    tokens = np.frombuffer(text, np.uint8).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(tokens, CONTEXT + 1)
    while True:
        yield windows[rng.integers(len(windows), size=BATCH)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small transformer on a text file.")
    parser.add_argument("text", nargs="?", type=Path, default=__file__, help="default: this file")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--log-every", type=int, default=20, metavar="STEPS")
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_bytes()
    except OSError as error:
        parser.error(str(error))
    if len(text) <= CONTEXT:
        parser.error(f"{arguments.text} has {len(text)} bytes, and needs more than {CONTEXT}")

    print(f"training on {jax.devices()[0]!r}")
    rng = np.random.default_rng(0)
    params = jax.device_put(initial_params(rng))
    state = jax.jit(OPTIMIZER.init)(params)
    for step, batch in zip(range(1, arguments.steps + 1), batches(text, rng), strict=False):
        params, state, loss = train_step(params, state, batch)
        if step == 1 or step % arguments.log_every == 0:
            print(f"step {step:4d}  loss {loss:.5f}", flush=True)


if __name__ == "__main__":
    main()

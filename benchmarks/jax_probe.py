"""Measures JAX on the platform that each request names: yonder, or its own cpu."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from probe import Samples, serve, time_each, time_per

Workload = tuple[Callable[..., Any], Any]

increment = jax.jit(lambda x: x + 1)


def put(value: Any, platform: str) -> Any:
    return jax.block_until_ready(jax.device_put(value, jax.devices(platform)[0]))


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / shape[0] ** 0.5


def mlp_step() -> Workload:
    def loss(weights: list[jax.Array], x: jax.Array, labels: jax.Array) -> jax.Array:
        for w in weights[:-1]:
            x = jax.nn.relu(x @ w)
        return -jnp.mean(jax.nn.log_softmax(x @ weights[-1]) * jax.nn.one_hot(labels, 10))

    def step(weights: list[jax.Array], x: jax.Array, labels: jax.Array) -> list[jax.Array]:
        gradients = jax.grad(loss)(weights, x, labels)
        return [w - 0.1 * g for w, g in zip(weights, gradients, strict=True)]

    weights = [normal(784, 512), normal(512, 512), normal(512, 10)]
    return step, (weights, normal(128, 784), np.arange(128, dtype=np.int32) % 10)


def transformer() -> Workload:
    batch, length, width, heads = 8, 128, 256, 4

    def forward(layers: list[list[jax.Array]], x: jax.Array) -> jax.Array:
        for attend, project, widen, narrow in layers:
            mixed = (jax.nn.standardize(x) @ attend).reshape(batch, length, 3, heads, -1)
            q, k, v = (mixed[:, :, i] for i in range(3))
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / (width / heads) ** 0.5
            attended = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)
            x = x + attended.reshape(x.shape) @ project
            x = x + jax.nn.gelu(jax.nn.standardize(x) @ widen) @ narrow
        return x

    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    return forward, ([[normal(*shape) for shape in shapes]] * 2, normal(batch, length, width))


def convolutions() -> Workload:
    def forward(kernels: list[jax.Array], x: jax.Array) -> jax.Array:
        for kernel in kernels:
            x = jax.nn.relu(
                jax.lax.conv_general_dilated(
                    x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
                )
            )
        return x

    kernels = [normal(3, 3, 3, 32), normal(3, 3, 32, 64), normal(3, 3, 64, 64)]
    return forward, (kernels, normal(16, 32, 32, 3))


def matmul() -> Workload:
    return jnp.matmul, (normal(1024, 1024), normal(1024, 1024))


def count_to(steps: int, x: Any) -> jax.Array:
    return jax.lax.fori_loop(0, steps, lambda i, y: y * 0.999 + i, x)


def scalar_loop() -> Workload:
    return functools.partial(count_to, 10_000), (np.float32(1),)


WORKLOADS = {f.__name__: f for f in (mlp_step, transformer, convolutions, matmul, scalar_loop)}


@functools.cache
def prepare(platform: str, name: str) -> Workload:
    """Compiles the workload, and checks that it gives what JAX's own backend does."""
    function, arguments = WORKLOADS[name]()
    compiled = jax.jit(function)
    results = [jax.tree.leaves(compiled(*put(arguments, p))) for p in (platform, "cpu")]
    for got, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-5 * np.abs(wanted).max())
    return compiled, put(arguments, platform)


def workload(platform: str, name: str, count: int) -> Samples:
    """Calls it `count` times, as a training loop would, and then waits."""
    function, arguments = prepare(platform, name)

    def run() -> None:
        for _ in range(count):
            result = function(*arguments)
        jax.block_until_ready(result)

    run()  # Both sides' threads and memory have gone cold since the last round.
    return time_per(count, run)


def workload_and_wait(platform: str, name: str, count: int) -> Samples:
    function, arguments = prepare(platform, name)
    return time_each(count, lambda: jax.block_until_ready(function(*arguments)))


def loop_step(platform: str, steps: int, count: int) -> Samples:
    x = put(np.float32(1), platform)
    loop = jax.jit(count_to, static_argnums=0)
    return time_per(steps * count, lambda: [loop(steps, x) for _ in range(count)][-1].item())


def chain(platform: str, count: int) -> Samples:
    def run(x: jax.Array) -> None:
        for _ in range(count):
            x = increment(x)
        assert float(x) == count

    return time_per(count, functools.partial(run, put(np.float32(0), platform)))


def launch_and_read(platform: str, count: int) -> Samples:
    x = put(np.float32(0), platform)
    return time_each(count, lambda: np.asarray(increment(x)))


def upload(platform: str, size: int) -> Samples:
    host = np.ones(size // 4, np.float32)
    return time_per(size, lambda: put(host, platform))


def download(platform: str, size: int) -> Samples:
    array = put(np.ones(size // 4, np.float32), platform)
    return time_per(size, lambda: np.asarray(array))


if __name__ == "__main__":
    serve(
        {
            f.__name__: f
            for f in (
                workload,
                workload_and_wait,
                loop_step,
                chain,
                launch_and_read,
                upload,
                download,
            )
        }
    )

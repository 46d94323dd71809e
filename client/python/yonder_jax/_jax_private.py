"""Every use of a private name of JAX's. Importing this changes nothing; `register` does."""

import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import api, callback, checkify, core, debugging, dispatch, xla_bridge
from jax._src.interpreters import mlir, pxla
from jax._src.lax import linalg
from jax._src.lib import xla_client

from yonder_jax import _native
from yonder_jax._native import PLATFORM

# JAX's rules for TPUs are those that need neither LAPACK nor a pointer into this process.
_LOWERED_AS_ON_TPU = (
    debugging.debug_callback_p,
    debugging.debug_print_p,
    checkify.check_p,
    linalg.eigh_p,
)

# How long after Ctrl-C the interpreter waits for a callback that is running.
_SECONDS_TO_EXIT = 2


def register() -> None:
    # Not register_plugin: JAX only logs what that raises, but passes on the errors of a factory.
    if PLATFORM not in xla_bridge._backend_factories:
        xla_bridge.register_backend_factory(PLATFORM, _make_client, fail_quietly=False)


def _make_client() -> Any:
    if not xla_client.pjrt_plugin_loaded(PLATFORM):
        xla_client.load_pjrt_plugin_dynamically(PLATFORM, _native.library_path())
    client = xla_bridge.make_pjrt_c_api_client(PLATFORM)
    _adapt_jax()
    return client


@functools.cache
def _adapt_jax() -> None:
    # The daemon's XLA cannot read Shardy's dialect, which otherwise appears even on one device.
    jax.config.update("jax_use_shardy_partitioner", False)
    mlir._platforms_with_donation.append(PLATFORM)
    rules = mlir._platform_specific_lowerings
    rules[PLATFORM].update({p: rules["tpu"][p] for p in _LOWERED_AS_ON_TPU})

    _wrap(callback, "emit_python_callback", _emit_python_callback)
    _wrap(dispatch.RuntimeTokenSet, "block_until_ready", _effects_barrier)
    _wrap(api, "clear_backends", functools.partial(_clear_backends, os.getpid()))


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function with one that calls `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


class _AsTpu:
    """A module context that claims to be a TPU's, so that callbacks become sends and recvs."""

    platforms = ("tpu",)

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


def _emit_python_callback(
    original: Callable[..., Any], ctx: Any, callback: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if tuple(ctx.module_context.platforms) != (PLATFORM,):
        return original(ctx, callback, *args, **kwargs)
    if kwargs.get("partitioned"):
        raise NotImplementedError("Yonder does not support callbacks with partitioned=True.")

    # JAX frees the operands' memory when the callback returns, even if the callback keeps them.
    def with_copies(*operands: np.ndarray) -> Any:
        return callback(*map(np.array, operands))

    as_tpu = ctx.replace(module_context=_AsTpu(ctx.module_context))
    return original(as_tpu, with_copies, *args, **kwargs)


def _await_callbacks() -> None:
    # Signal handlers run between the calls.
    while not _native.library().YonderAwaitCallbacks():
        pass


def _effects_barrier(original: Callable[[Any], None], tokens: Any) -> None:
    # JAX's own wait is deaf to Ctrl-C.
    if tokens.output_runtime_tokens:
        _await_callbacks()
    try:
        original(tokens)
    except jax.errors.JaxRuntimeError:
        # JAX would keep the failed tokens, and raise the same error at every later barrier.
        tokens.clear()
        raise


def _clear_backends(pid: int, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """JAX calls this at exit, after the exit handlers of any program that uses JAX."""
    if not threading.main_thread().is_alive():
        # The callbacks that failed have been logged, and those about to be cancelled need not be.
        dispatch.runtime_tokens.clear()
        if os.getpid() == pid:
            _end_session()
    original(*args, **kwargs)


def _end_session() -> None:
    """Lets pending callbacks run, unless the user wants out. None may run during finalisation."""
    interrupted = isinstance(getattr(sys, "last_exc", None), KeyboardInterrupt)
    try:
        if not interrupted:
            _await_callbacks()
    except KeyboardInterrupt:
        interrupted = True
    if not _native.library().YonderClose(_SECONDS_TO_EXIT if interrupted else 0):
        # Ctrl-C reaches only the main thread, so nothing else will stop a callback that is stuck.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(128 + signal.SIGINT)


def is_committed(array: jax.Array) -> bool:
    return array._committed


def array_from_shards(
    shape: Sequence[int],
    weak_type: bool,
    committed: bool,
    sharding: jax.sharding.Sharding,
    shards: Sequence[np.ndarray],
    devices: Sequence[jax.Device],
) -> jax.Array:
    """Uploads the shards as they are.

    The public functions decide `weak_type` and `committed` themselves. Both affect what JAX
    compiles, so an array that came back without them would miss the daemon's cache.
    """
    aval = core.ShapedArray(tuple(shape), shards[0].dtype, weak_type=weak_type)
    aval = core.update_aval_with_sharding(aval, sharding)
    return pxla.batched_device_put(aval, sharding, list(shards), list(devices), committed)

"""Named host channels for programs exported from JAX, which has no functions for send and recv."""

from typing import Any

import jax
from jax._src import effects  # JAX has no public way to declare an ordered effect.
from jax.extend.core import Effect, Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

DEVICE_TO_HOST, HOST_TO_DEVICE = 2, 3


class Transfer(Effect):
    """Makes JAX thread a token through a program's transfers, as first parameter and result."""


TRANSFER = Transfer()
effects.lowerable_effects.add_type(Transfer)
effects.ordered_effects.add_type(Transfer)
effects.control_flow_allowed_effects.add_type(Transfer)


def finish(context: Any, op: Any, name: str) -> Any:
    """Names a transfer's channel, passes its token on, and returns its other results."""
    attributes: dict[str, ir.Attribute] = {"_xla_host_transfer_rendezvous": ir.StringAttr.get(name)}
    op.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(attributes)
    *values, token = op.results
    context.set_tokens_out(mlir.TokenSet({TRANSFER: token}))
    return values


def lower_send(context: Any, value: Any, *, name: str, number: int) -> Any:
    token = context.tokens_in.get(TRANSFER)
    handle = stablehlo.ChannelHandle.get(number, DEVICE_TO_HOST)
    return finish(context, stablehlo.SendOp([value], token, handle, is_host_transfer=True), name)


def lower_recv(context: Any, *, name: str, number: int, aval: Any) -> Any:
    token = context.tokens_in.get(TRANSFER)
    handle = stablehlo.ChannelHandle.get(number, HOST_TO_DEVICE)
    types = [ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype)), token.type]
    return finish(context, stablehlo.RecvOp(types, token, handle, is_host_transfer=True), name)


send_p = Primitive("host_send")
send_p.multiple_results = True
send_p.def_effectful_abstract_eval(lambda value, **_: ([], {TRANSFER}))
mlir.register_lowering(send_p, lower_send)

recv_p = Primitive("host_recv")
recv_p.def_effectful_abstract_eval(lambda aval, **_: (aval, {TRANSFER}))
mlir.register_lowering(recv_p, lower_recv)


class HostChannels:
    """Emits StableHLO's send and recv, on channels with the given names and ids."""

    def __init__(self, **numbers: int) -> None:
        self._numbers = numbers

    def send(self, channel: str, value: jax.Array) -> None:
        send_p.bind(value, name=channel, number=self._numbers[channel])

    def recv(self, channel: str, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        aval = jax.core.ShapedArray(shape, dtype)
        return recv_p.bind(name=channel, number=self._numbers[channel], aval=aval)

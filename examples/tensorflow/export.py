"""Exports a small regression model's training as TensorFlow functions.

Writes to FOLDER: model.pb, a function library with `train_step` and `train`; the variables' first
values, in variables/; and a batch, as x.npy and y.npy.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import function_pb2

FEATURES = 4
HIDDEN = 16


def function_library(*functions: tf.types.experimental.ConcreteFunction) -> bytes:
    """Serializes concrete functions, and all that they call, as a FunctionDefLibrary."""
    definitions = {
        definition.signature.name: definition
        for function in functions
        for definition in [function.function_def, *function.graph.as_graph_def().library.function]
    }
    return function_pb2.FunctionDefLibrary(function=definitions.values()).SerializeToString()


def add_op(name: str, inputs: list[tf.Tensor], **attributes: dict[str, Any]) -> list[tf.Tensor]:
    """Adds an op that has no Python function, as those below, to the graph being traced."""
    values = {key: tf.compat.v1.AttrValue(**fields) for key, fields in attributes.items()}
    return list(tf.compat.v1.get_default_graph().create_op(name, inputs, attrs=values).outputs)


def send_to_host(key: str, value: tf.Tensor) -> None:
    dtype = {"type": value.dtype.as_datatype_enum}
    add_op("XlaSendToHost", [value], key={"s": key.encode()}, Tinput=dtype)


def recv_from_host(key: str, spec: tf.TensorSpec) -> tf.Tensor:
    dtype, shape = {"type": spec.dtype.as_datatype_enum}, {"shape": spec.shape.as_proto()}
    return add_op("XlaRecvFromHost", [], key={"s": key.encode()}, Toutput=dtype, shape=shape)[0]


def host_compute(
    key: str, inputs: list[tf.Tensor], outputs: list[tf.TensorSpec]
) -> list[tf.Tensor]:
    results = add_op(
        "XlaHostCompute",
        inputs,
        key={"s": key.encode()},
        Tinputs={"list": {"type": [each.dtype.as_datatype_enum for each in inputs]}},
        Toutputs={"list": {"type": [each.dtype.as_datatype_enum for each in outputs]}},
        shapes={"list": {"shape": [each.shape.as_proto() for each in outputs]}},
        ancestors={"list": {}},
        shape_inference_graph={"func": {}},
    )
    for result, spec in zip(results, outputs, strict=True):
        result.set_shape(spec.shape)
    return results


class Model:
    """A network with one hidden layer, trained by gradient descent."""

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self.variables = {
            "hidden": tf.Variable(random.normal(0, 0.5, (FEATURES, HIDDEN)).astype(np.float32)),
            "bias": tf.Variable(np.zeros(HIDDEN, np.float32)),
            "output": tf.Variable(random.normal(0, 0.25, HIDDEN).astype(np.float32)),
        }

    def train_step(self, x: tf.Tensor, y: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        """Updates the variables, and returns the loss before the update."""
        hidden, bias, output = variables = list(self.variables.values())
        with tf.GradientTape() as tape:
            predicted = tf.linalg.matvec(tf.tanh(tf.matmul(x, hidden) + bias), output)
            loss = tf.reduce_mean(tf.square(predicted - y))
        for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
            variable.assign_sub(rate * gradient)
        return loss

    def train(self, x: tf.Tensor, y: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        """Trains until the host answers a loss with a rate of 0. Returns the number of steps."""
        steps = tf.constant(0)
        while rate > 0:
            loss = self.train_step(x, y, rate)
            steps += 1
            (rate,) = host_compute("schedule", [steps, loss], [tf.TensorSpec([], tf.float32)])
        return steps


def batch(size: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(size).normal(size=(size, FEATURES)).astype(np.float32)
    return x, np.sin(x[:, 0]) + x[:, 1] / 2


def export(model: Model, folder: Path) -> None:
    signature = [tf.TensorSpec([None, FEATURES]), tf.TensorSpec([None]), tf.TensorSpec([])]
    functions = [
        tf.function(method, jit_compile=True).get_concrete_function(*signature)
        for method in (model.train_step, model.train)
    ]
    (folder / "variables").mkdir(parents=True, exist_ok=True)
    (folder / "model.pb").write_bytes(function_library(*functions))
    for name, variable in model.variables.items():
        np.save(folder / "variables" / f"{name}.npy", variable.numpy())
    for name, value in zip(
        ("x", "y", "rate"), (*batch(64), np.array(0.1, np.float32)), strict=True
    ):
        np.save(folder / f"{name}.npy", value)

    # A function takes the variables that it captured after its own arguments, in order of use.
    names = {id(variable.handle): name for name, variable in model.variables.items()}
    for function in functions:
        captured = (f"var:{names[id(handle)]}" for handle in function.captured_inputs)
        print(function.function_def.signature.name, "takes x y rate", *captured)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    export(Model(), parser.parse_args().folder)

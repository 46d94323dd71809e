"""Measures the peer: TensorFlow's remote executor, running XLA-compiled functions.

It starts its own server. Both ends of that executor run any code for anyone and listen on all
interfaces, so they get a network namespace that has loopback alone.
"""

import fcntl
import os
import socket
import struct
import sys

from probe import Process, Samples, serve, time_each, time_per

ADDRESS = "127.0.0.1:7071"
REMOTE = "/job:worker/replica:0/task:0/device:CPU:0"
LOCAL = "/job:localhost/replica:0/task:0/device:CPU:0"


def leave_the_network() -> None:
    """Must come before any import that starts a thread."""
    os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNET)
    set_flags, up = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP.
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))


def run_server() -> None:
    import tensorflow as tf

    server = tf.distribute.Server(tf.train.ClusterSpec({"worker": [ADDRESS]}))
    print(server.target, flush=True)
    serve({})


def run_client() -> None:
    import numpy as np
    import tensorflow as tf

    tf.config.experimental_connect_to_host(ADDRESS)
    compiled = tf.function(lambda x: x + 1, jit_compile=True, autograph=False)
    increment = tf.function(lambda x: compiled(x), autograph=False)

    def chain(count: int) -> Samples:
        def run() -> None:
            x = tf.zeros(())
            for _ in range(count):
                x = increment(x)
            assert x.numpy() == count

        return time_per(count, run)

    def launch_and_read(count: int) -> Samples:
        x = tf.fill((), 0.0)
        return time_each(count, lambda: increment(x).numpy())

    def upload(size: int) -> Samples:
        # A new tensor, because TensorFlow remembers those that it has uploaded.
        with tf.device(LOCAL):
            host = tf.constant(np.ones(size // 4, np.float32))
        return time_per(size, lambda: tf.identity(host)[0].numpy())

    def download(size: int) -> Samples:
        remote = tf.fill([size // 4], 1.0)
        remote[0].numpy()
        return time_per(size, remote.numpy)

    print("ready", flush=True)
    with tf.device(REMOTE):
        serve({f.__name__: f for f in (chain, launch_and_read, upload, download)})


def main() -> None:
    if sys.argv[1:] == ["serve"]:
        return run_server()
    try:
        leave_the_network()
    except OSError as error:
        sys.exit(f"TensorFlow's executor needs a network namespace of its own: {error}")
    with Process(sys.executable, __file__, "serve") as server:
        server.read_words()
        run_client()


if __name__ == "__main__":
    main()

"""Drives a daemon with nothing but generated stubs, as a client in any language would.

It launches running_total.mlir, answers each of its recvs with a number from the command line, and
prints what it sends back. docs/install.md shows how to generate the stubs.
"""

import argparse
import queue
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
from yonder.v1 import device_service_pb2 as pb
from yonder.v1.command_pb2 import Argument, Command, Launch, Read
from yonder.v1.device_service_pb2_grpc import DeviceServiceStub
from yonder.v1.host_channel_pb2 import Acknowledgement, HostValue
from yonder.v1.program_pb2 import Program
from yonder.v1.tensor_pb2 import S32, Shape, Tensor

# The client chooses its handles, so one batch can make a buffer and read it.
PROGRAM, RESULT = 1, 2


def converse(rpc: Callable, subscription: Any, reply: Callable) -> None:
    """Subscribes on a bidirectional RPC, and replies to each response until the session ends."""
    outgoing: queue.SimpleQueue = queue.SimpleQueue()
    outgoing.put(subscription)
    try:
        for response in rpc(iter(outgoing.get, None)):
            outgoing.put(reply(response))
    finally:
        outgoing.put(None)


def feed(response: pb.HostSendResponse, terms: list[float]) -> pb.HostSendRequest:
    """Answers the recvs that are waiting."""
    return pb.HostSendRequest(
        values=[
            HostValue(
                launch=request.launch,
                device=request.device,
                channel_id=request.channel_id,
                value=Tensor(shape=request.shape, values=[terms[request.ordinal - 1]]),
            )
            for request in response.requests
        ]
    )


def show(response: pb.HostRecvResponse) -> pb.HostRecvRequest:
    """Prints what the program sent. The launch ends only once all of it is acknowledged."""
    reply = pb.HostRecvRequest()
    for sent in response.values:
        transfer = sent.transfer
        print(transfer.attributes["_xla_host_transfer_rendezvous"], *sent.value.values)
        reply.acknowledgements.append(
            Acknowledgement(launch=transfer.launch, device=transfer.device, through=transfer.number)
        )
    return reply


def launch(device: DeviceServiceStub, session: str, count: int) -> Iterator[Tensor]:
    """Compiles and runs the program, and yields the tensors that were read."""
    program = Program(text=Path(__file__).with_suffix(".mlir").read_text())
    device.Compile(iter([pb.CompileRequest(session=session, handle=PROGRAM, program=program)]))

    argument = Argument(value=Tensor(shape=Shape(type=S32), values=[count]))
    commands = [
        Command(launch=Launch(program=PROGRAM, arguments=[argument], results=[RESULT])),
        Command(read=Read(buffer=RESULT)),
    ]
    for response in device.Submit(iter([pb.SubmitRequest(session=session, commands=commands)])):
        for completion in response.completions:
            if completion.HasField("error"):
                sys.exit(f"command {completion.sequence} failed: {completion.error.message}")
            if completion.HasField("tensor"):
                yield completion.tensor


def run(device: DeviceServiceStub, terms: list[float]) -> None:
    # With readable_tensors, small tensors come as numbers instead of bytes.
    session = device.OpenSession(pb.OpenSessionRequest(readable_tensors=True)).session
    with ThreadPoolExecutor(2) as threads:
        try:
            to_device = pb.HostSendRequest(session=session, subscribe=True)
            to_host = pb.HostRecvRequest(session=session, subscribe=True)
            threads.submit(converse, device.HostSend, to_device, lambda asked: feed(asked, terms))
            threads.submit(converse, device.HostRecv, to_host, show)
            for result in launch(device, session, len(terms)):
                print("result", *result.values)
        finally:
            # This also ends the two subscriptions.
            device.CloseSession(pb.CloseSessionRequest(session=session))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="the daemon's HOST:PORT or unix:PATH")
    parser.add_argument("terms", nargs="*", type=float, help="the numbers to add")
    arguments = parser.parse_args()
    try:
        with grpc.insecure_channel(arguments.address) as channel:
            run(DeviceServiceStub(channel), arguments.terms)
    except grpc.RpcError as error:
        sys.exit(f"{error.code().name}: {error.details()}")


if __name__ == "__main__":
    main()

"""What only a client written against the protos can do, and get wrong."""

import contextlib
import queue
from pathlib import Path

import pytest
from cli_support import eventually
from conftest import TIMEOUT
from operations_protocol import Peer, refused, s32

RECEIVES_ONE = """\
func.func @main(%start: !stablehlo.token) -> tensor<i32> {
  %value, %end = "stablehlo.recv"(%start) {
    channel_handle = #stablehlo.channel_handle<handle = 2, type = 3>, is_host_transfer = true
  } : (!stablehlo.token) -> (tensor<i32>, !stablehlo.token)
  return %value : tensor<i32>
}
"""

UPLOAD = {"upload": {"buffer": 1, "bulk": True, "value": {"shape": {"type": "U8", "dims": [4]}}}}


@pytest.fixture
def peer(daemon):
    with Peer(daemon) as connected:
        yield connected


@pytest.fixture
def session(peer):
    opened = peer.open()
    yield opened
    peer.call("CloseSession", session=opened)


@pytest.mark.parametrize(
    ("data", "cause"), [(b"abc", "ended after 3"), (b"abcde", "a chunk of 5 at offset 0")]
)
def test_an_upload_of_the_wrong_size_fails_its_command(peer, session, data, cause):
    with peer.submit(session, UPLOAD) as replies:
        with refused("INVALID_ARGUMENT", cause):
            peer.call("Upload", session=session, command=1, data=data)
        assert cause in next(replies).completions[0].error.message


def test_a_chunk_after_the_last_is_refused(peer, session):
    chunks = [{"session": session, "command": 1, "data": b"abcd"}, {"offset": 4, "data": b"e"}]
    with peer.submit(session, UPLOAD), refused("INVALID_ARGUMENT", "a chunk of 1 at offset 4"):
        list(peer.start("Upload", iter(chunks)))


def test_partial_uploads_add_up(peer, session):
    with peer.submit(session, UPLOAD):
        peer.call("Upload", session=session, command=1, offset=2, data=b"cd", partial=True)
        peer.call("Upload", session=session, command=1, data=b"ab")
        assert peer.call("Download", session=session, buffer=1).data == b"abcd"


def test_run_reports_feeds_that_are_left_over(peer):
    feeds = [{"channel_id": channel, "value": s32(7)} for channel in (2, 2, 2, 5)]
    run = peer.call("Run", program={"text": RECEIVES_ONE}, feeds=feeds)
    assert run.results[0].values == [7]
    assert [(c.channel_id, c.taken, c.unused) for c in run.leftovers] == [(2, 1, 2), (5, 0, 1)]


def test_run_takes_an_op_with_several_results(peer):
    vector = {"shape": {"type": "F32", "dims": [3]}, "values": [5, 9, 7]}
    run = peer.call("Run", op={"name": "TopKV2"}, arguments=[vector, s32(2)], op_results=2)
    assert [result.values for result in run.results] == [[9, 7], [1, 2]]


def test_connections_beyond_those_with_a_thread_are_served_and_threads_end(start_daemon):
    daemon = start_daemon()

    def connection_threads():
        count = 0
        for name in Path(f"/proc/{daemon.process.pid}/task").glob("*/comm"):
            with contextlib.suppress(OSError):  # The thread has just ended.
                count += name.read_text() == "yonder-link\n"
        return count

    with contextlib.ExitStack() as stack:
        for _ in range(300):
            assert stack.enter_context(Peer(daemon)).call("ListDevices").devices
        assert connection_threads() == 256
    eventually(lambda: connection_threads() == 0)


def test_values_ahead_of_their_launches_are_bounded(start_daemon):
    with Peer(start_daemon("--limit", "queued_bytes=1MiB")) as peer:
        value = {"launch": 1, "value": {"data": bytes(3 << 20)}}
        early = {"session": peer.open(), "values": [value]}
        ended = queue.SimpleQueue()
        calls = [peer.start("HostSend", iter([early])) for _ in range(8)]
        for call in calls:
            call.add_done_callback(ended.put)
        assert "`queued_bytes`" in ended.get(timeout=TIMEOUT).details()


def test_requests_go_back_to_host_send_when_host_recv_ends(peer, session):
    peer.call("Compile", session=session, handle=1, program={"text": RECEIVES_ONE})
    subscription = {"session": session, "subscribe": True}
    both = peer.start("HostRecv", iter([subscription | {"include_host_send": True}]))
    with peer.submit(session, {"launch": {"program": 1, "results": [0]}}):
        assert next(both).host_send.requests[0].channel_id == 2
        requests = peer.start("HostSend", iter([subscription]))
        both.cancel()
        assert next(requests).requests[0].channel_id == 2

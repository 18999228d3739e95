"""The sending helpers, between the two ends of sockets and pipes made here."""

import asyncio
import multiprocessing
import os
import socket
import sys
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist
import zmq
import zmq.asyncio

import ivalue
from ivalue.wire import connections, distributed, zeromq
from tests.wire.samples import assert_same, samples


@pytest.fixture
def context():
    context = zmq.Context()
    yield context
    context.destroy(linger=0)


def zeromq_pair(context, address="inproc://test"):
    sender, receiver = context.socket(zmq.PAIR), context.socket(zmq.PAIR)
    sender.bind(address)
    receiver.connect(sender.last_endpoint)
    return sender, receiver


@pytest.mark.parametrize("address", ["inproc://test", "tcp://127.0.0.1:*"])
def test_zeromq_tensors_may_change_once_sent(context, address):
    sender, receiver = zeromq_pair(context, address)
    large = torch.ones(1 << 20)
    zeromq.send(sender, [samples(), large, np.ones(1 << 20)])
    large.zero_()
    values, tensor, array = zeromq.recv(receiver)
    assert_same(values, samples())
    assert tensor.all() and array.flags.writeable


def test_zeromq_sends_nothing_of_a_refused_value(context):
    sender, receiver = zeromq_pair(context)
    with pytest.raises(ivalue.UnsupportedValueError):
        zeromq.send(sender, [np.ones(2), object()], prefix=[b"topic"])
    sender.send_multipart([b"not", b"ours"])
    zeromq.send(sender, 1, prefix=[b"topic"])
    with pytest.raises(ivalue.WireError):
        zeromq.recv(receiver)
    assert zeromq.recv_with_prefix(receiver) == ([b"topic"], 1)


def test_zeromq_subscribers_share_no_memory(context):
    publisher = context.socket(zmq.XPUB)
    publisher.set(zmq.XPUB_VERBOSE, 1)
    publisher.bind("inproc://test")
    subscribers = [context.socket(zmq.SUB) for _ in range(2)]
    for subscriber in subscribers:
        subscriber.connect("inproc://test")
        subscriber.subscribe(b"")
        publisher.recv()
    zeromq.send(publisher, np.ones(1 << 16))
    assert not np.shares_memory(*map(zeromq.recv, subscribers))


def test_a_cell_is_borrowed_until_it_has_been_sent():
    cell = ivalue.Cell(np.ones(1 << 20))
    ours, theirs = multiprocessing.Pipe()
    sender = threading.Thread(target=connections.send, args=(ours, cell))
    sender.start()
    assert theirs.poll(60) and cell.try_borrow_mut() is None
    with connections.recv(theirs).borrow_mut() as array:
        assert array.all() and array.flags.writeable
    sender.join()
    assert cell.try_borrow_mut() is not None


@pytest.mark.parametrize("size", [1 << 16, 1 << 18, (1 << 18) + 1])
def test_a_connection_gives_writable_arrays(size):
    array = np.arange(size).astype(np.uint8)
    ours, theirs = multiprocessing.Pipe()
    sender = threading.Thread(target=connections.send, args=(ours, array))
    sender.start()
    arrived = connections.recv(theirs)
    sender.join()
    assert np.array_equal(arrived, array) and arrived.flags.writeable


def test_a_connection_tells_its_end_from_a_cut_message():
    ours, theirs = multiprocessing.Pipe()
    connections.send(ours, samples())
    ours.send_bytes(ivalue.encode(np.ones(2))[0])
    ours.close()
    assert_same(connections.recv(theirs), samples())
    with pytest.raises(ivalue.WireError, match="middle of a message"):
        connections.recv(theirs)
    with pytest.raises(EOFError):
        connections.recv(theirs)


def values_of_many_sizes():
    yield from (None, samples(), [np.arange(1 << 16), np.arange(1 << 16) + 1, np.ones(1)])
    yield from (np.ones(size, np.uint8) for size in range(3990, 4060, 16))


def exchange_over_gloo(rank, meeting_point):
    dist.init_process_group("gloo", init_method=meeting_point, rank=rank, world_size=2)
    for value in values_of_many_sizes():
        assert_same(distributed.broadcast(value if rank else "ignored", src=1), value)
        if rank:
            assert_same(distributed.recv(0, tag=3), value)
        else:
            distributed.send(value, 1, tag=3)
    with (
        ivalue.limits.override(header_bytes=1000 if rank else 10**6),
        pytest.raises(ivalue.LimitError) if rank else nullcontext(),
    ):
        distributed.broadcast(["x" * 5000, np.ones(1 << 16)], src=0)
    for dtype in torch.bfloat16, torch.uint16, torch.complex64, torch.float8_e5m2:
        tensor = torch.ones(1 << 16, dtype=dtype)
        arrived = distributed.broadcast(tensor, src=0)
        assert arrived.dtype is dtype
        assert torch.equal(arrived.view(torch.uint8), tensor.view(torch.uint8))
    dist.destroy_process_group()


def test_gloo_carries_any_value(tmp_path, monkeypatch, request):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    monkeypatch.syspath_prepend(request.config.rootpath)
    torch.multiprocessing.spawn(exchange_over_gloo, ((tmp_path / "group").as_uri(),), 2)


def test_zeromq_sends_nothing_under_a_bad_prefix(context):
    sender, receiver = zeromq_pair(context)
    for prefix in [b"a", ""], b"topic":
        with pytest.raises(ivalue.UsageError, match="prefix"):
            zeromq.send(sender, 0, prefix=prefix)
    zeromq.send(sender, 1)
    assert zeromq.recv(receiver) == 1


def test_asyncio_sockets_send_and_receive():
    async def exchange():
        with zmq.asyncio.Context() as context:
            sender, receiver = context.socket(zmq.PUSH), context.socket(zmq.PULL)
            with sender, receiver:
                sender.bind("inproc://test")
                large = np.ones(1 << 18)
                queued = [zeromq.send(sender, large), zeromq.send(sender, samples(), prefix=[b"t"])]
                large[:] = 0
                receiver.connect("inproc://test")
                arrived = await asyncio.gather(
                    zeromq.recv(receiver), zeromq.recv_with_prefix(receiver), *queued
                )
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(zeromq.recv(receiver), 0.01)
                await zeromq.send(sender, np.ones(1))
                return *arrived[:2], await zeromq.recv(receiver, tensors="torch")

    array, (prefix, values), last = asyncio.run(asyncio.wait_for(exchange(), 60))
    assert array.all() and array.flags.writeable and prefix == [b"t"] and torch.is_tensor(last)
    assert_same(values, samples())


@pytest.mark.parametrize("count", [0, 1, 20])
def test_a_connection_goes_on_after_a_header_over_the_limit(count):
    ours, theirs = multiprocessing.Pipe()
    values = ["x" * 5000, [np.ones(9000 * n + 9000) for n in range(count)], np.ones(3)], "next"
    sender = threading.Thread(target=lambda: [connections.send(ours, each) for each in values])
    sender.start()
    with ivalue.limits.override(header_bytes=1000):
        with pytest.raises(ivalue.LimitError):
            connections.recv(theirs)
        assert connections.recv(theirs) == "next"
    sender.join()


@pytest.mark.skipif(sys.platform == "win32", reason="its pipes carry whole messages")
@pytest.mark.parametrize("in_header", [False, True])
def test_a_peer_that_ends_inside_a_frame(in_header):
    ours, theirs = multiprocessing.Pipe()
    if not in_header:
        ours.send_bytes(ivalue.encode(np.ones(2))[0])
    os.write(ours.fileno(), (16).to_bytes(4) + b"half")
    ours.close()
    with pytest.raises(ivalue.WireError, match="middle of a message"):
        connections.recv(theirs)

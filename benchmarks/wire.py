"""Encode plus decode beside pickle and msgspec, and whole messages over ZeroMQ and gloo."""

import multiprocessing
import os
import pickle
import socket
from functools import partial

import msgspec
import numpy as np
import torch
import torch.distributed as dist
import zmq

import ivalue
from benchmarks.harness import compare
from ivalue.wire import distributed, zeromq


def messages(convert):
    """Return the three messages by name, with each array passed through `convert`."""
    random = np.random.default_rng(0)

    def tensor(*shape):
        return convert(random.random(shape, np.float32))

    call = "aten::addmm", [tensor(8), tensor(4, 8), tensor(8, 8)], {"beta": 1, "alpha": 0.5}
    return {
        "a call with 3 small tensors": call,
        "1,000 small tensors": {f"layers.{n}.weight": tensor(4, 8) for n in range(1000)},
        "one tensor of 64 MB": {"weight": tensor(4096, 4096)},
    }


def as_torch(array):
    return torch.from_numpy(array).clone()


def plain_data():
    rows = [
        {"id": n, "name": f"item {n}", "score": n / 7, "tags": ["a", "b"], "box": [n, n, 9, 9]}
        for n in range(2000)
    ]
    return {"2,000 plain records": rows, "100,000 floats": [n / 3 for n in range(100_000)]}


def through_frames(value):
    return ivalue.decode(ivalue.encode(value))


def through_pickle(value):
    return pickle.loads(pickle.dumps(value, 5))


def through_pickle_out_of_band(value):
    buffers = []
    return pickle.loads(pickle.dumps(value, 5, buffer_callback=buffers.append), buffers=buffers)


def through_msgspec(value):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(value))


def in_process():
    suites = [
        (" (torch)", messages(as_torch), "pickle 5", through_pickle, [20] * 3),
        (
            " (NumPy)",
            messages(np.asarray),
            "pickle 5 out of band",
            through_pickle_out_of_band,
            [1.5, 1.5, None],
        ),
        ("", plain_data(), "pickle 5", through_pickle, [None] * 2),
        ("", plain_data(), "msgspec", through_msgspec, [None] * 2),
    ]
    for label, values, peer, theirs, targets in suites:
        for (name, value), target in zip(values.items(), targets, strict=True):
            ours = partial(through_frames, value)
            yield compare(
                f"Encode and decode {name}{label}", ours, peer, partial(theirs, value), target
            )
    large, smaller = (partial(through_frames, np.ones(size << 18, np.float32)) for size in (64, 1))
    yield compare("Encode and decode an array of 64 MB", large, "the same for 1 MB", smaller)


def join_group(rank, scratch):
    os.environ["GLOO_SOCKET_IFNAME"] = next(
        n for _, n in socket.if_nameindex() if n.startswith("lo")
    )
    dist.init_process_group(
        "gloo", init_method=(scratch / "group").as_uri(), rank=rank, world_size=2
    )


def acknowledge(port, scratch):
    """Decode each message in the way that is named before it, and acknowledge it."""
    join_group(1, scratch)
    with zmq.Context() as context, context.socket(zmq.PAIR) as peer:
        peer.connect(f"tcp://127.0.0.1:{port}")
        while (how := peer.recv()) != b"done":
            zeromq.recv(peer) if how == b"ours" else peer.recv_pyobj()
            peer.send(b"")
    how = torch.zeros(1)
    while dist.recv(how, 0) == 0 and (choice := how.item()):
        distributed.recv(0) if choice == 1 else dist.recv_object_list([None], 0)
        dist.send(how, 0)
    dist.destroy_process_group()


def over_zeromq(peer, is_ours, value):
    peer.send(b"ours" if is_ours else b"theirs", zmq.SNDMORE)
    zeromq.send(peer, value) if is_ours else peer.send_pyobj(value, protocol=5)
    peer.recv()


def over_gloo(how, value):
    dist.send(how, 1)
    distributed.send(value, 1) if how.item() == 1 else dist.send_object_list([value], 1)
    dist.recv(how, 1)


def end_to_end(scratch):
    values = messages(as_torch)
    with zmq.Context() as context, context.socket(zmq.PAIR) as peer:
        port = peer.bind_to_random_port("tcp://127.0.0.1")
        spawn = multiprocessing.get_context("spawn")
        receiver = spawn.Process(target=acknowledge, args=(port, scratch), daemon=True)
        receiver.start()
        join_group(0, scratch)
        for name, value in values.items():
            ours, theirs = (partial(over_zeromq, peer, is_ours, value) for is_ours in (True, False))
            yield compare(f"Send {name} over ZeroMQ", ours, "send_pyobj", theirs, 3)
        peer.send(b"done")
    for name, value in values.items():
        ours, theirs = (partial(over_gloo, torch.tensor([how]), value) for how in (1.0, 2.0))
        yield compare(f"Send {name} over gloo", ours, "send_object_list", theirs, 3)
    dist.send(torch.zeros(1), 1)
    dist.destroy_process_group()
    receiver.join()


def run(scratch):
    yield from in_process()
    yield from end_to_end(scratch)

"""Encode plus decode beside pickle and msgspec, and whole messages over each transport."""

import multiprocessing
import os
import pickle
import random
import socket
from functools import partial
from itertools import cycle

import msgspec
import numpy as np
import ormsgpack
import torch
import torch.distributed as dist
import zmq

import ivalue
from benchmarks.harness import compare
from ivalue.wire import connections, distributed, zeromq


def messages(convert):
    """Return the three messages by name, with each array passed through `convert`."""
    generator = np.random.default_rng(0)

    def tensor(*shape):
        return convert(generator.random(shape, np.float32))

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


def mixed_data():
    """Values that MessagePack cannot write by itself."""
    network = torch.nn.Sequential(*(torch.nn.Linear(8, 4) for _ in range(50)))
    optimizer = torch.optim.Adam(network.parameters())
    for parameter in network.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return {
        "Adam's state for 100 parameters": optimizer.state_dict(),
        "2,000 tuples": [(n, n / 7, "a") for n in range(2000)],
    }


def through_bytes(value):
    return ivalue.loads(ivalue.dumps(value))


def through_ormsgpack(value):
    return ormsgpack.unpackb(ormsgpack.packb(value))


def through_frames(value):
    return ivalue.decode(ivalue.encode(value))


def through_pickle(value):
    return pickle.loads(pickle.dumps(value, 5))


def through_pickle_out_of_band(value):
    buffers = []
    return pickle.loads(pickle.dumps(value, 5, buffer_callback=buffers.append), buffers=buffers)


def through_msgspec(value):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(value))


def mixed_shapes():
    """Tensors of a few bytes to 100 KB, in three dtypes."""
    shapes = [(), (64,), (16, 16), (3, 3, 8, 8), (256,), (32, 48), (7, 5)] * 100
    shapes[::100] = [(160, 160)] * 7
    dtypes = cycle([torch.float32, torch.float32, torch.bfloat16, torch.int64])
    return {f"block.{n}": torch.randn(shape).to(next(dtypes)) for n, shape in enumerate(shapes)}


def irregular_data():
    """Rows that no column fits: fields that are missing, None, ragged or nested."""
    chance = random.Random(0)
    rows = [
        {"id": n, "score": chance.choice([None, 0.5]), "spans": [{"at": [n] * (n % 4)}] * (n % 2)}
        for n in range(2000)
    ]
    rows = [{key: x for key, x in row.items() if chance.random() < 0.8} for row in rows]
    return {"2,000 irregular records": rows, "10 irregular records": rows[:10]}


def one_after_another():
    """A structure that recurs gets a plan, so time both sorts of stream."""
    call = "a call with 3 small tensors"
    for label, convert, peer, theirs, target in [
        ("torch", as_torch, "pickle 5", through_pickle, 20),
        ("NumPy", np.asarray, "pickle 5 out of band", through_pickle_out_of_band, 1.5),
    ]:
        name, tensors, keywords = messages(convert)[call]
        repeated = [(name, tensors, {**keywords, "beta": n}) for n in range(2000)]
        varied = [(name, tensors, {"alpha": 0.5, f"beta{n}": 1}) for n in range(2000)]
        for case, values, wanted in (call, repeated, target), (f"{call}, new keys", varied, None):
            for value in values:
                through_frames(value)
            ours, others = (partial(next, map(f, cycle(values))) for f in (through_frames, theirs))
            yield compare(f"Encode and decode {case} ({label})", ours, peer, others, wanted)


def in_process():
    tensors, arrays = (dict([*messages(each).items()][1:]) for each in (as_torch, np.asarray))
    tensors["700 tensors of mixed shapes"] = mixed_shapes()
    suites = [
        (" (torch)", tensors, "pickle 5", through_pickle, [20, 20, 20]),
        (" (NumPy)", arrays, "pickle 5 out of band", through_pickle_out_of_band, [1.5, None]),
        ("", plain_data(), "pickle 5", through_pickle, [1, None]),
        ("", plain_data(), "msgspec", through_msgspec, [None] * 2),
        ("", plain_data(), "ormsgpack alone", through_ormsgpack, [None] * 2),
        ("", mixed_data(), "pickle 5", through_pickle, [None, 1]),
        ("", irregular_data(), "pickle 5", through_pickle, [None] * 2),
    ]
    for label, values, peer, theirs, targets in suites:
        for (name, value), target in zip(values.items(), targets, strict=True):
            ours = partial(through_frames, value)
            yield compare(
                f"Encode and decode {name}{label}", ours, peer, partial(theirs, value), target
            )
    state = torch.nn.Sequential(*(torch.nn.Linear(8, 4) for _ in range(500))).state_dict()
    ours, theirs = partial(through_frames, state), partial(through_pickle, state)
    yield compare("Encode and decode a state dict of 1,000 tensors", ours, "pickle 5", theirs)
    large, smaller = (partial(through_frames, np.ones(size << 18, np.float32)) for size in (64, 1))
    yield compare("Encode and decode an array of 64 MB", large, "the same for 1 MB", smaller)
    for name, value in messages(np.asarray).items():
        ours, theirs = partial(through_bytes, value), partial(through_pickle, value)
        yield compare(f"`dumps` and `loads` of {name} (NumPy)", ours, "pickle 5", theirs)


def join_group(rank, scratch):
    os.environ["GLOO_SOCKET_IFNAME"] = next(
        n for _, n in socket.if_nameindex() if n.startswith("lo")
    )
    dist.init_process_group(
        "gloo", init_method=(scratch / "group").as_uri(), rank=rank, world_size=2
    )


def acknowledge(port, pipe, scratch):
    """Decode each run of messages in the way that is named before it, then answer."""
    join_group(1, scratch)
    with zmq.Context() as context, context.socket(zmq.PAIR) as peer:
        peer.connect(f"tcp://127.0.0.1:{port}")
        receivers = {
            "ours over ZeroMQ": partial(zeromq.recv, peer),
            "send_pyobj": peer.recv_pyobj,
            "ours over a pipe": partial(connections.recv, pipe),
            "pickle 5": pipe.recv,
            "ours over gloo": partial(distributed.recv, 0),
            "send_object_list": partial(dist.recv_object_list, [None], 0),
        }
        for way, count in iter(peer.recv_json, None):
            for _ in range(count):
                receivers[way]()
            peer.send(b"")
    dist.destroy_process_group()


def deliver(peer, way, send, value, count):
    peer.send_json([way, count])
    for _ in range(count):
        send(value)
    peer.recv()


def end_to_end(scratch):
    with zmq.Context() as context, context.socket(zmq.PAIR) as peer:
        port = peer.bind_to_random_port("tcp://127.0.0.1")
        spawn = multiprocessing.get_context("spawn")
        pipe, far_end = spawn.Pipe()
        receiver = spawn.Process(target=acknowledge, args=(port, far_end, scratch), daemon=True)
        receiver.start()
        join_group(0, scratch)
        transports = [
            (
                "ZeroMQ",
                partial(zeromq.send, peer),
                "send_pyobj",
                partial(peer.send_pyobj, protocol=5),
            ),
            ("a pipe", partial(connections.send, pipe), "pickle 5", partial(send_pickle, pipe)),
            ("gloo", partial(distributed.send, dst=1), "send_object_list", send_object),
        ]
        for transport, send, way, their_send in transports:
            target = None if transport == "a pipe" else 3
            for (name, value), count in zip(messages(as_torch).items(), (20, 1, 1), strict=True):
                ours = partial(deliver, peer, f"ours over {transport}", send, value, count)
                theirs = partial(deliver, peer, way, their_send, value, count)
                row = compare(f"Send {name} over {transport}", ours, way, theirs, target)
                yield row._replace(ours=row.ours / count, theirs=row.theirs / count)
        peer.send_json(None)
        receiver.join()
    dist.destroy_process_group()


def send_pickle(pipe, value):
    pipe.send_bytes(pickle.dumps(value, 5))


def send_object(value):
    dist.send_object_list([value], 1)


def run(scratch):
    yield from one_after_another()
    yield from in_process()
    yield from end_to_end(scratch)

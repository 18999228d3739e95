"""Broadcast a state dict and send results back with `torch.distributed` on gloo, on loopback."""

import os
import pathlib
import socket
import tempfile

import torch
import torch.distributed as dist

from ivalue.wire import distributed

RANKS = 2


def run(rank, meeting_point):
    dist.init_process_group("gloo", init_method=meeting_point, rank=rank, world_size=RANKS)
    model = torch.nn.Linear(256, 128)

    # In place of broadcast_object_list, send_object_list and recv_object_list.
    model.load_state_dict(distributed.broadcast(model.state_dict() if rank == 0 else None, src=0))
    with torch.no_grad():
        output = model(torch.ones(16, 256))
    if rank == 0:
        for _ in range(RANKS - 1):
            report = distributed.recv()
            print(f"rank {report['rank']} agrees: {torch.equal(report['output'], output)}")
    else:
        distributed.send({"rank": rank, "output": output}, dst=0)
    dist.destroy_process_group()


def main():
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ["GLOO_SOCKET_IFNAME"] = loopback
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (pathlib.Path(folder, "group").as_uri(),), RANKS)


if __name__ == "__main__":
    main()

"""Run a function as the ranks of a gloo group, forked from a process that has imported torch."""

import os
import tempfile
import traceback

import torch.distributed as dist


def on_ranks(world, work):
    with tempfile.TemporaryDirectory() as folder:
        children = [os.fork() or _as_rank(rank, world, folder, work) for rank in range(world)]
        if any([os.waitpid(child, 0)[1] for child in children]):  # noqa: C419 - wait for them all
            raise SystemExit("a rank failed")


def _as_rank(rank, world, folder, work):
    try:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world)
        work(rank, world)
        dist.barrier()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)

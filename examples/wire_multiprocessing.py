"""Send torch tensors to a child process that uses NumPy alone, over a `multiprocessing` pipe."""

import multiprocessing

from ivalue.wire import connections


def normalize(connection):
    batch = connections.recv(connection, tensors="numpy")
    batch["pixels"] -= batch["pixels"].mean()
    connections.send(connection, batch)


def main():
    import torch

    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=normalize, args=(theirs,))
    child.start()
    connections.send(ours, {"pixels": torch.tensor([1.0, 2.0, 6.0]), "size": (1, 3)})
    print(connections.recv(ours, tensors="torch"))
    child.join()


if __name__ == "__main__":
    main()

"""Ask a server for a result over ZeroMQ. Run with `python examples/wire_zeromq.py`."""

import threading

import numpy as np
import zmq

from ivalue.wire import zeromq


def serve_once(socket):
    (client,), request = zeromq.recv_with_prefix(socket, expect="Dict[str, Tensor]")
    means = {name: np.asarray(tensor.mean()) for name, tensor in request.items()}
    zeromq.send(socket, ("means", means), prefix=[client])


def main():
    with (
        zmq.Context() as context,
        context.socket(zmq.ROUTER) as server,
        context.socket(zmq.DEALER) as client,
    ):
        port = server.bind_to_random_port("tcp://127.0.0.1")
        client.connect(f"tcp://127.0.0.1:{port}")
        thread = threading.Thread(target=serve_once, args=(server,))
        thread.start()

        images = np.ones((16, 3, 64, 64), np.float32)
        zeromq.send(client, {"images": images, "first row": images[0, 0, 0]})
        images[:] = 0  # safe as soon as `send` has returned
        label, means = zeromq.recv(client)
        thread.join()
    print(label, {name: float(mean) for name, mean in means.items()})


if __name__ == "__main__":
    main()

"""A worker that keeps tensors in cells and runs operators on them for a client, over ZeroMQ."""

import multiprocessing
from typing import NamedTuple

import numpy as np
import zmq

import ivalue
from ivalue.wire import zeromq


@ivalue.register(name="example.Handle")
class Handle(NamedTuple):
    """Stands in a message for a cell of the worker's."""

    number: int


# A worker names the operators that it runs: some others read files.
OPERATORS = {
    "aten::add_.Tensor": ivalue.ops.aten.add_.Tensor,
    "aten::mm": ivalue.ops.aten.mm.default,
    "aten::t": ivalue.ops.aten.t.default,
}


class Worker:
    def __init__(self):
        self.cells = []

    def keep(self, cell):
        self.cells.append(cell)
        return Handle(len(self.cells) - 1)

    def answer(self, name, arguments):
        stack = [self.cells[each.number] if type(each) is Handle else each for each in arguments]
        if name == "put":
            return [self.keep(ivalue.Cell(value)) for value in stack]
        if name == "get":
            return stack
        # The call borrows its cells, and a result that is a view joins the group of its base.
        OPERATORS[name].call_boxed(stack)
        return list(map(self.keep, stack))


def serve(port):
    worker = Worker()
    with zmq.Context() as context, context.socket(zmq.REP) as socket:
        socket.connect(f"tcp://127.0.0.1:{port}")
        while True:
            try:
                request = zeromq.recv(socket, expect="Optional[Tuple[str, List[Any]]]")
                if request is None:
                    return
                reply = "ok", worker.answer(*request)
            except (ivalue.Error, LookupError) as error:
                reply = "error", str(error)
            zeromq.send(socket, reply)


def main():
    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        port = socket.bind_to_random_port("tcp://127.0.0.1")
        process = multiprocessing.get_context("spawn").Process(target=serve, args=(port,))
        process.start()

        def ask(name, *arguments):
            zeromq.send(socket, (name, list(arguments)))
            status, results = zeromq.recv(socket)
            return results if status == "ok" else f"refused: {results.splitlines()[0]}"

        (matrix,) = ask("put", np.float32([[1, 2], [3, 4]]))
        (transposed,) = ask("aten::t", matrix)
        ask("aten::add_.Tensor", transposed, np.float32([10, 0]), 1)  # writes through the view
        (product,) = ask("aten::mm", matrix, transposed)
        for cell in ask("get", matrix, product):
            with cell.borrow() as tensor:
                print(tensor.tolist())
        print(ask("aten::mm", matrix, "text"))
        zeromq.send(socket, None)
        process.join()


if __name__ == "__main__":
    main()

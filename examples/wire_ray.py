"""Pass IValues, custom objects and torch tensors through the tasks, actors and store of Ray."""

import os
import pathlib
import tempfile

import numpy as np
import torch

import ivalue


@ivalue.custom_class("example.History")
class History:
    def __init__(self) -> None:
        self.steps = []

    def add(self, step: ivalue.Tensor) -> None:
        self.steps.append(step)

    def __getstate__(self) -> list[ivalue.Tensor]:
        return self.steps

    def __setstate__(self, steps: list[ivalue.Tensor]) -> None:
        self.steps = steps


class Recorder:
    def __init__(self, history):
        self.history = history

    def record(self, step):
        self.history.add(step)
        return self.history


def total(value):
    return ivalue.IValue([float(tensor.sum()) for tensor in value.to_tensor_list()])


def keep_ray_local(home):
    """By default Ray asks for cloud metadata, probes a public address and reports usage."""
    pathlib.Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")


def main():
    import ray

    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=200_000_000)

    stored = ray.put(ivalue.IValue([np.ones(100_000), torch.ones(100_000)]))
    first, second = (ray.get(stored).to_tensor_list()[0] for _ in range(2))
    print("the array views the store:", np.shares_memory(first, second))
    print("task:", ray.get(ray.remote(total).remote(stored)))

    # From here on a plain tensor travels out of band too, and a row brings only its own bytes.
    ivalue.wire.ray.register_tensors()
    row = torch.ones(1000, 1000)[3]
    print("bytes of one row:", ray.get(ray.put(row)).untyped_storage().nbytes())

    recorder = ray.remote(Recorder).remote(History())
    history = ray.get(recorder.record.remote(row))
    print("actor:", type(history).__name__, [tuple(step.shape) for step in history.steps])
    ray.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        keep_ray_local(folder)
        main()

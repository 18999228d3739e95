"""Score the rows of a .npy file with a TorchScript model, on Ray actors that need no torch.

ray start --head
python examples/score_on_ray.py model.pt rows.npy scores.npy

By default Ray contacts addresses outside the machine; wire_ray.py shows how to keep it local.
"""

import sys

import numpy as np
import ray
from ray.util import ActorPool

import ivalue

ACTORS, ROWS_IN_A_BATCH = 2, 256


@ray.remote
class Scorer:
    def __init__(self, model):
        self.model = model

    def score(self, batch):
        return self.model(batch)


def score(model, rows):
    # The actors on one machine read the weights from Ray's store, without copies.
    stored = ray.put(model)
    pool = ActorPool([Scorer.remote(stored) for _ in range(ACTORS)])
    batches = [rows[at : at + ROWS_IN_A_BATCH] for at in range(0, len(rows), ROWS_IN_A_BATCH)]
    return np.concatenate(list(pool.map(lambda actor, batch: actor.score.remote(batch), batches)))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    model_path, rows_path, scores_path = sys.argv[1:]
    ray.init("auto", ignore_reinit_error=True)  # joins the cluster that is running
    np.save(scores_path, score(ivalue.load(model_path).eval(), np.load(rows_path)))

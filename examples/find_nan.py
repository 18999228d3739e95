"""Print the tensors of a checkpoint that hold NaN or an infinity, in the order of the file.

python examples/find_nan.py checkpoint.pt
"""

import sys

import numpy as np

import ivalue

if len(sys.argv) != 2:
    sys.exit(__doc__)
for name, tensor in ivalue.state_dict(ivalue.load(sys.argv[1], mmap=True)).items():
    if isinstance(tensor, np.ndarray) and (count := np.count_nonzero(~np.isfinite(tensor))):
        print(f"{name!r}: {count} of {tensor.size} are not finite")

"""Set one tensor of a checkpoint to zero, and save a file that default torch.load opens.

python examples/change_one_weight.py checkpoint.pt model 0.bias edited.pt
"""

import sys

import ivalue

if len(sys.argv) != 5:
    sys.exit(__doc__)
source, part, name, target = sys.argv[1:]
weights = ivalue.load(source)[part]
weights[name][...] = 0
ivalue.save(weights, target)

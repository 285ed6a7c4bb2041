"""Starts CUDA in a real PyTorch that has none, and prints what the shim made of that, as JSON.

Only the calls into PyTorch's C++ are replaced, so its own queue, lock and checks all run.
"""

import faulthandler
import json
import pickle
import sys

import torch

# A deadlock on PyTorch's lock would otherwise leave no trace.
faulthandler.dump_traceback_later(240, exit=True)
cuda, limits, current = torch.cuda, [], 0
found = {"queued": [call.__module__ for call, _ in cuda._queued_calls].count("_vramq_torch")}
found["pickles"] = pickle.loads(pickle.dumps(cuda.set_device)) is cuda.set_device
found["compiled"] = torch.compile(lambda x: x * 2, backend="eager", fullgraph=True)(
    torch.ones(1)
).item()


def exchange(card):
    global current
    # PyTorch's C++ does this too, and so enters the start again from within the shim's call.
    cuda._lazy_init()
    before, current = current, card
    return before


def limit(fraction, card):
    global current
    # Older releases leave that card as the current one.
    current = card
    limits.append([card, fraction])


cuda._queued_calls[:] = [
    each for each in cuda._queued_calls if each[0].__module__ == "_vramq_torch"
]
cuda._cudart = object()
cuda._exchange_device = cuda._maybe_exchange_device = torch._C._cuda_setDevice = exchange
cuda.device_count = torch._C._cuda_getDeviceCount = lambda: int(sys.argv[1])
torch._C._cuda_init = lambda: None
torch._C._cuda_setMemoryFraction = limit
cuda.init()
print(json.dumps(found | {"limits": limits, "current": current}))

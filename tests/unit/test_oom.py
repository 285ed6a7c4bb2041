import pytest

from vramq.gpu_worker.worker import oom

TRACE = 'Traceback (most recent call last):\n  File "train.py", line 1\n'
TORCH = TRACE + "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"

RAN_OUT = {
    "PyTorch": TORCH,
    "PyTorch, in a kernel": TRACE + "RuntimeError: CUDA error: out of memory\n",
    "JAX, with its dump": TRACE + "RESOURCE_EXHAUSTED: Out of memory\n" + "Buffer 1\n" * 5000,
    "TensorFlow": TRACE + "ResourceExhaustedError: OOM when allocating tensor with shape[8]\n",
    "CuPy": TRACE + "OutOfMemoryError: Out of memory allocating 8,000 bytes\n",
    "a C++ program": "step 1\ncudaErrorMemoryAllocation\n",
    "under torchrun": TORCH + TRACE + "torch.distributed.elastic.ChildFailedError:\n",
    "then a destructor": TORCH + "Exception ignored in: <function f>\n" + TRACE + "TypeError\n",
    "then other ranks": TORCH + (TRACE + "Connection closed\n") * 3 + TRACE + "ChildFailedError\n",
    "wrapped": TORCH + "\nDuring handling of the above exception:\n\n" + TRACE + "ValueError\n",
}
DID_NOT = {
    "another error": TRACE + "KeyError: 'lr'\n",
    "a caught traceback long ago": TORCH + "step\n" * 5000,
    "a full disk": TRACE + "ResourceExhaustedError: ckpt; No space left on device\n",
    "host RAM": TRACE + "MemoryError\n",
    "recovered, then another error": "CUDA out of memory, halving\n" + TRACE + "KeyError\n",
    "recovered long ago": "CUDA out of memory, halving\n" + "step\n" * 5000,
}


@pytest.mark.parametrize("name", RAN_OUT | DID_NOT)
def test_ran_out(name):
    assert oom.ran_out((RAN_OUT | DID_NOT)[name].encode()) == (name in RAN_OUT)

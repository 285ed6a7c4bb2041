import pytest

from vramq.gpu_worker.worker import vram_errors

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
# Each of these is the part of a library's message that tells its family.
MESSAGES = {
    "the driver": "RuntimeError: CUDA driver error: out of memory",
    "Triton": "RuntimeError: Triton Error [CUDA]: out of memory",
    "NCCL": "Last error:\nCuda failure 2 'out of memory'",
    "ROCm": "torch.cuda.OutOfMemoryError: HIP out of memory.",
    "cuDNN": "RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    "cuFFT": "RuntimeError: cuFFT error: CUFFT_ALLOC_FAILED",
    "JAX": "RESOURCE_EXHAUSTED: Failed to allocate request for 2GiB on device ordinal 0",
    "old JAX": "Resource exhausted: Out of memory while trying to allocate 512 bytes.",
    "TensorFlow's copy": "Failed copying input tensor: Dst tensor is not initialized.",
    "llama.cpp": "cudaMalloc failed: out of memory",
    "ONNX Runtime": "Failed to allocate memory for requested buffer of size 4096",
    "TensorRT": "Error Code 1: Cuda Runtime (out of memory)",
    "FAISS": "alloc fail (cudaMalloc error out of memory [2])",
    "Paddle": "Out of memory error on GPU 0. Cannot allocate 1.5GB memory on GPU 0",
    "RMM": "MemoryError: std::bad_alloc: out_of_memory: RMM failure",
    "Numba": "CudaAPIError: [2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY",
    "CUDA.jl": "ERROR: Out of GPU memory trying to allocate 2.000 GiB",
    "accelerate": "RuntimeError: No executable batch size found, reached zero.",
    "vLLM's cache": "ValueError: No available memory for the cache blocks.",
    "SGLang": "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
}
RAN_OUT |= {name: f"{TRACE}{text}\n" for name, text in MESSAGES.items()}
RAN_OUT["vLLM's engine, then its server"] = (
    f"{TRACE}ValueError: 3 GiB is less than desired GPU memory utilization (0.9, 20 GiB).\n"
    f"{TRACE}RuntimeError: Engine core initialization failed. See root cause above.\n"
)
RAN_OUT["then a peer"] = TORCH + TRACE + "RuntimeError: Connection closed by peer\n"
DID_NOT = {
    "TensorFlow's host RAM": TRACE + "ResourceExhaustedError: OOM on CPU:0 by allocator cpu\n",
    "JAX's host RAM": TRACE + "RESOURCE_EXHAUSTED: Out of memory allocating 800 bytes.\n",
    "pinned RAM": TRACE + "cudaHostAlloc failed: out of memory\n",
    "a kernel's shared memory": TRACE + "OutOfResources: out of resource: shared memory\n",
    "source that speaks of it": TRACE + "    except torch.OutOfMemoryError:\nKeyError\n",
    "another CUDA error": TRACE + "CUDA error: an illegal memory access was encountered\n",
    "another error": TRACE + "KeyError: 'lr'\n",
    "a caught traceback long ago": TORCH + "step\n" * 5000,
    "a full disk": TRACE + "ResourceExhaustedError: ckpt; No space left on device\n",
    "host RAM": TRACE + "MemoryError\n",
    "recovered, then another error": "CUDA out of memory, halving\n" + TRACE + "KeyError\n",
    "recovered long ago": "CUDA out of memory, halving\n" + "step\n" * 5000,
}


@pytest.mark.parametrize("name", RAN_OUT | DID_NOT)
def test_ran_out(name):
    assert vram_errors.ran_out_of_vram((RAN_OUT | DID_NOT)[name].encode()) == (name in RAN_OUT)

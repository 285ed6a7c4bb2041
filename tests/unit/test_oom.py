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
    "SGLang's weights": "ValueError: Loaded weights leave no GPU memory for the KV cache under",
    "SGLang's advice": "ValueError: Raise --mem-fraction-static above 0.812",
    "SGLang's states": "RuntimeError: Not enough GPU memory for hybrid (mamba/linear-attention)",
    "SGLang's tokens": "RuntimeError: Decode out of memory. Try to lower your batch size.",
    "cuDNN 9": "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "CTranslate2": "RuntimeError: CUDA failed with error out of memory",
    "Open3D": "RuntimeError: [Open3D Error] CUDA runtime error: out of memory",
    "with advice": "RuntimeError: CUDA out of memory. Try reducing the batch size to 8.",
}
RAN_OUT |= {name: f"{TRACE}{text}\n" for name, text in MESSAGES.items()}
RAN_OUT["vLLM's engine, then its server"] = (
    f"{TRACE}ValueError: 3 GiB is less than desired GPU memory utilization (0.9, 20 GiB).\n"
    f"{TRACE}RuntimeError: Engine core initialization failed. See root cause above.\n"
)
RAN_OUT["then a peer"] = TORCH + TRACE + "RuntimeError: Connection closed by peer\n"

GGML = "alloc_buffer: allocating 7825.94 MiB on device 0: cudaMalloc failed: out of memory\n"
TENSORRT = "[TRT] [E] [resizePhysical::151] Error Code 2: OutOfMemory (no further information)\n"
NCCL = "n:1:2 [3] alloc.h:185 NCCL WARN Failed to CUDA calloc 6291456 bytes\n"
XLA = "E cuda_driver.cc] failed to allocate 9.7G from device: CUDA_ERROR_OUT_OF_MEMORY\n"
NOT_LOADED = TRACE + "ValueError: Failed to load model from file: m.gguf\n"
NO_ENGINE = TRACE + "AttributeError: 'NoneType' object has no attribute 'serialize'\n"
LAUNCHER = TRACE + "torch.distributed.elastic.ChildFailedError:\n"
NO_CACHE = TRACE + "ValueError: Loaded weights leave no GPU memory for the KV cache\n"
SCHEDULER_DIED = (
    f"{TRACE}RuntimeError: Rank 0 scheduler died during initialization (exit code: -9). "
    "If exit code is -9 (SIGKILL), a common cause is the OS OOM killer.\n"
)
FRAMES = '  File "layers.py", line 9, in forward\n    return self.inner(x)\n' * 200
RAN_OUT |= {
    "llama.cpp's model": GGML + "llama_model_load: error loading model\n" + NOT_LOADED,
    "llama.cpp's context": GGML + TRACE + "ValueError: Failed to create llama_context\n",
    "llama.cpp's old binding": GGML + TRACE + "    assert self.ctx is not None\nAssertionError\n",
    "llama.cpp under LangChain": (
        f"{GGML}{TRACE}ValidationError: 1 validation error for LlamaCpp\n"
        "  Value error, Could not load Llama model from path: m.gguf\n"
    ),
    "llama.cpp, wrapped": (
        f"{GGML}{NOT_LOADED}\nDuring handling of the above exception:\n\n{TRACE}KeyError: 'llm'\n"
    ),
    "llama.cpp, then a destructor": GGML + NOT_LOADED + "Exception ignored in: f\n" + NO_ENGINE,
    "llama.cpp under torchrun": GGML + NOT_LOADED + LAUNCHER,
    "llama.cpp, deep in a program": GGML
    + TRACE
    + FRAMES
    + "RuntimeError: llama_decode returned -2",
    "llama.cpp's second try": GGML + "retrying without pipeline parallelism\n" + GGML + NOT_LOADED,
    "TensorRT's missing engine": TENSORRT + NO_ENGINE,
    "TensorRT under Polygraphy": (
        f"{TENSORRT}{TRACE}PolygraphyException: Could not deserialize engine. See log for details."
    ),
    "NCCL's log": (
        NCCL
        + "n:1:2 [3] NCCL INFO transport/p2p.cc:204 -> 1\n\n" * 20
        + f"[rank3]: {TRACE}[rank3]: RuntimeError: NCCL Error 1: unhandled cuda error\n"
    ),
    "cuBLAS under TensorFlow": (
        "E cuda_blas.cc] failed to create cublas handle: CUBLAS_STATUS_ALLOC_FAILED\n"
        f"{TRACE}InternalError: Attempting to perform BLAS operation using StreamExecutor\n"
    ),
    "XLA leaves cuDNN no room": XLA + TRACE + "XlaRuntimeError: DNN library initialization failed",
    "SGLang's scheduler, then its engine": NO_CACHE + SCHEDULER_DIED,
    "SGLang's scheduler, then its pipe": (
        f"{NO_CACHE}Rank 0 scheduler is dead.\nExit code: 1\n{TRACE}EOFError\n"
    ),
    "a C++ rank under torchrun": "what(): CUDA error: out of memory\n" + LAUNCHER,
    "then a launcher's long traceback": TORCH + TRACE + FRAMES + "ChildFailedError:\n",
    "then another rank's own error": TORCH + TRACE + "BrokenPipeError\n" + LAUNCHER,
}
PRINTED = "CUDA out of memory. Tried to allocate 2.00 GiB\n"
DID_NOT = {
    "cuDNN 9's host RAM": TRACE + "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
    "another error of cuDNN": TRACE + "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR\n",
    "SGLang's host RAM": SCHEDULER_DIED,
    "SGLang's advice for any error": (
        f"{TRACE}Exception: Capture cuda graph failed: invalid argument\n"
        "1. set --mem-fraction-static to a smaller value\n"
    ),
    "a bad model": "llama_model_load: error loading model: invalid magic\n" + NOT_LOADED,
    "llama.cpp's host RAM": "failed to allocate CUDA_Host buffer of size 9\n" + NOT_LOADED,
    "llama.cpp's retry": GGML + "failed, retrying without pipeline parallelism\n" + NO_ENGINE,
    "a library's message, then work": GGML + "step\n" * 4 + NO_ENGINE,
    "a library's message, then a bug": GGML + TRACE + "TypeError: f() takes 1 argument\n",
    "a library's message, then a file": GGML + TRACE + "FileNotFoundError: failed to open x\n",
    "a library's message, then a kernel's bug": (
        f"{GGML}{TRACE}RuntimeError: CUDA error: device-side assert triggered\n"
    ),
    "source that speaks of failing": GGML + TRACE + "    log(failed / 0)\nZeroDivisionError: x\n",
    "TensorRT skips a tactic": TENSORRT + "[TRT] [W] Skipping tactic 3\n" + NO_ENGINE,
    "XLA asks for less": XLA + TRACE + "ValueError: Failed to convert a NumPy array to a Tensor\n",
    "TensorFlow's warning": (
        "Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.59GiB. "
        f"The caller indicates that this is not a failure\n{NO_ENGINE}"
    ),
    "PyTorch's warning": "[W CUDACachingAllocator.cpp] allocation failed with OOM on device 0\n",
    "caught and printed, then a vague error": PRINTED + NO_ENGINE,
    "caught, then another error under torchrun": PRINTED + TRACE + "KeyError: 'lr'\n" + LAUNCHER,
    "a batch-size finder, then an exit": TORCH + "Retrying with batch size 8\nno such data set\n",
    "a batch-size finder under torchrun": (
        f"{TORCH}Reducing batch size to 8\n{TRACE}KeyError: 'lr'\n{LAUNCHER}"
    ),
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

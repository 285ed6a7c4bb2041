import time
from pathlib import Path

_group = {}


def init_process_group(backend, init_method, *, rank, world_size):
    _group.update(file=Path(init_method.removeprefix("file://")), size=world_size)


def all_reduce(tensor):
    with _group["file"].open("a") as file:
        file.write(f"{tensor.value}\n")
    while len(values := _group["file"].read_text().split()) < _group["size"]:
        time.sleep(0.05)
    tensor.value = sum(map(int, values))


destroy_process_group = _group.clear

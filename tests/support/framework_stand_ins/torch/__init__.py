import stand_in_card as card

from . import cuda

uint8 = "uint8"


class Tensor:
    def __init__(self, size_mb=1, value=None):
        self.value = value
        cuda.allocate(self, size_mb)

    def __getitem__(self, index):
        with (card.FOLDER / "xids").open("a") as events:
            events.write(f"{card.uuid()} 43 -1\n")
        raise RuntimeError("CUDA error: device-side assert triggered")

    def item(self):
        return self.value


def empty(size, *, dtype, device):
    return Tensor(size >> 20)


def ones(*shape, device):
    return Tensor()


def tensor(values, *, device):
    return Tensor(value=values[0])


def mm(first, second):
    cuda.queued_s += 0.005

"""The warm function of the soak, which notes each call that it serves."""

import time

import vramq


@vramq.warm(setup=dict)
def note(_, path, name):
    with open(path, "a") as file:
        file.write(f"{name}\n")
    time.sleep(0.05)
    return name

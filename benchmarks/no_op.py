"""A warm function that does nothing."""

import vramq


@vramq.warm(setup=dict)
def no_op(_, number):
    return number

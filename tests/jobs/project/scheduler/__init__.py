import broker
import vramq


def whose():
    return broker.WHOSE


@vramq.warm(setup=lambda: 2)
def times(factor, number):
    return factor * number

from datetime import timedelta

from tests.support.waiting import DEADLINE

LONG = timedelta(seconds=DEADLINE)
SHORT = timedelta(seconds=0.2)


def receive(receiver, source, step=1, timeout=LONG):
    return receiver.recv_checkpoint(0, source.metadata(), step, timeout)


def carried(pair, state):
    source, receiver = pair
    source.send_checkpoint([1], 1, state, LONG)
    try:
        return receive(receiver, source)
    finally:
        source.disallow_checkpoint()

"""Streams whose samples show their lane, their epoch and their draws."""

from data_helpers import draws


def plain(lane, lanes, epoch):
    """Lanes differ in length, and so begin their epochs at different steps."""
    return ((lane, epoch, count, *draws()) for count in range(5 + 3 * lane))


class Resumable:
    def __init__(self, lane, lanes, epoch):
        self.lane, self.epoch, self.count = lane, epoch, 0

    def __iter__(self):
        while self.count < 37 + 3 * self.lane:
            self.count += 1
            yield self.lane, self.epoch, self.count - 1, *draws()

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]

"""Notifications that let their receiver check that none is lost, repeated or out of order."""

import secrets
import struct

from tests.soak.payload import Violation

_FORMAT = struct.Struct("<QQQ")  # the series, the number, and the last number that succeeded
# This begins the notification of a write that its sender did not wait for.
FINAL_WRITE = b"final write "


class Series:
    """The numbered notifications from one agent to one run of another."""

    def __init__(self):
        self._id = secrets.randbits(64)
        self._number = self._succeeded = 0

    def send_with(self, submit):
        """`submit(payload)` must return once the transfer has succeeded, or raise."""
        self._number += 1
        submit(_FORMAT.pack(self._id, self._number, self._succeeded))
        self._succeeded = self._number


class NotificationChecker:
    def __init__(self):
        # For each sender, this has its series and the numbers that it may yet report as successful.
        self._seen = {}
        self.final_writes = set()

    def check(self, notifications):
        for peer, payload in notifications:
            if payload.startswith(FINAL_WRITE):
                self.final_writes.add(payload)
                continue
            series, number, succeeded = _FORMAT.unpack(payload)
            known, seen = self._seen.get(peer, (None, None))
            seen = seen if known == series else [0]
            if number <= seen[-1]:
                raise Violation(f"notification {number} of {peer} came after {seen[-1]}")
            if succeeded not in seen:
                raise Violation(f"notification {succeeded} of {peer} succeeded but never came")
            self._seen[peer] = series, [*seen[seen.index(succeeded) :], number]

"""Gives a job its --signal ahead of a planned stop. This module uses only the standard library."""

import math
import time
from collections.abc import Callable


class Notice:
    def __init__(self, notify: Callable[[], bool], lead_s: float, deadline: float) -> None:
        """`notify` sends the signal, and tells whether any process handles it."""
        self._notify, self._lead_s, self._deadline = notify, lead_s, deadline
        self.is_heard = False
        self._is_given = False
        self._ends_at = -math.inf

    def follow(self, deadline: float) -> None:
        """Takes up a changed time limit. A job that gets more time gets its signal again."""
        if deadline > self._deadline:
            self._is_given = False
        self._deadline = deadline

    def next_moment(self) -> float:
        """Returns the monotonic time at which the notice is due, or the job must be stopped."""
        if self.is_running:
            return self._ends_at
        due_at = self._deadline - self._lead_s
        return due_at if time.monotonic() < due_at else self._deadline

    def give_if_due(self, is_preempted: bool) -> None:
        """Sends the signal once. If no process handles it yet, a later call tries again."""
        now = time.monotonic()
        is_due = is_preempted or now >= self._deadline - self._lead_s
        if self._lead_s and is_due and not self._is_given:
            self._is_given = self._notify()
            self.is_heard |= self._is_given
            self._ends_at = min(now + self._lead_s, self._deadline)

    @property
    def is_running(self) -> bool:
        return self._is_given and time.monotonic() < self._ends_at

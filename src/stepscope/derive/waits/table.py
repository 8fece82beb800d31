"""Waits as columns."""

from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Self

import numpy as np

from stepscope.model.arrays import UNKNOWN, Array, Ids, Integers, Times


class Why(IntEnum):
    SYNC = 0  # a call that waits, or that copies a value from the device
    UPLOAD = 1  # a copy to the device that holds the host until it is done
    FULL_QUEUE = 2
    POLL = 3
    THREAD = 4  # for another thread, which waits for the device
    SPIN = 5  # no event says so
    COLLECTIVE = 6  # from here on, the wait is for other ranks
    MESSAGE = 7


SYNCS = (Why.SYNC, Why.POLL, Why.THREAD, Why.SPIN)  # the ways in which a program asks for the device's results


class Certainty(IntEnum):
    """Whether a stretch is a wait, or a dependency is real. Reported figures count those from LIKELY up."""

    NO = 0
    POSSIBLE = 1
    LIKELY = 2
    CERTAIN = 3


@dataclass(frozen=True)
class Waits:
    """One row per wait. One with no length marks where the host would have waited, had the work been slower."""

    begin: Times
    end: Times
    why: Integers
    certainty: Integers
    event: Ids  # the call that waited; else an event beside the wait, on its thread
    work: Ids  # the device work or collective that it waited for; -1 if that is only known by the next two
    issued_by: Times  # on each stream, it waited for the last work that was launched before this
    done_by: Times  # and had ended by this

    @classmethod
    def of(
        cls,
        begin: Times,
        end: Times,
        why: Integers | int,
        event: Ids,
        *,
        certainty: Integers | int = Certainty.CERTAIN,
        work: Ids | int = -1,
        issued_by: Times | int = UNKNOWN,
        done_by: Times | int = UNKNOWN,
    ) -> Self:
        columns = (begin, end, why, certainty, event, work, issued_by, done_by)
        return cls(*(np.broadcast_to(np.asarray(each, np.int64), len(begin)) for each in columns))

    @classmethod
    def none(cls) -> Self:
        return cls(*(np.zeros(0, np.int64) for _ in fields(cls)))

    def __add__(self, other: "Waits") -> Self:
        return type(self)(*(np.append(getattr(self, each.name), getattr(other, each.name)) for each in fields(self)))

    def __len__(self) -> int:
        return len(self.begin)

    def take(self, kept: Array) -> Self:
        return type(self)(*(getattr(self, column.name)[kept] for column in fields(self)))

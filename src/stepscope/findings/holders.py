"""Which code holds some host time, by inclusive time: the user's function if there is one, and never a mere loop."""

from functools import cached_property, partial

import numpy as np

from stepscope.derive.stacks import open_at_start
from stepscope.knowledge import python_frames
from stepscope.knowledge.pytorch_names import is_anonymous_frame
from stepscope.model.arrays import Ids, Mask, group_numbers, sum_by
from stepscope.model.intervals import Intervals, covered_by
from stepscope.model.kinds import Kind, Role
from stepscope.model.message import joined
from stepscope.model.trace import Trace

_MOST = 0.6
_NAMED_KINDS = (Kind.PYTHON, Kind.ANNOTATION, Kind.PHASE, Kind.OP, Kind.RUNTIME)
_MODEL_ROLES = (Role.MODULE, Role.FORWARD, Role.BACKWARD, Role.OPTIMIZER, Role.DATA_LOADING, Role.ITERATION)


class Holders:
    """The named host events among `rows`. Each mask is over `self.rows`."""

    def __init__(self, trace: Trace, rows: Ids) -> None:
        self.trace, self.rows = trace, rows[np.isin(trace.events.kind[rows], _NAMED_KINDS)]

    @cached_property
    def model_events(self) -> Ids:
        """The step's own work: loading, modules, operators that get differentiated, backward and the optimizer."""
        events = self.trace.events
        is_differentiated = np.isin(self.rows, events.forward[events.forward >= 0], kind="table")
        return self.rows[np.isin(events.role[self.rows], _MODEL_ROLES) | is_differentiated]

    @cached_property
    def is_loop(self) -> Mask:
        """It runs the model, or was open when the recording began. Such a frame holds all time, and explains none."""
        events, rows = self.trace.events, self.rows
        starts = np.sort(events.start[self.model_events])
        holds_model = np.searchsorted(starts, events.end(rows)) > np.searchsorted(starts, events.start[rows], "right")
        return holds_model | open_at_start(self.trace, rows)

    @cached_property
    def is_frame(self) -> Mask:
        return np.equal(self.trace.events.kind[self.rows], int(Kind.PYTHON))

    @cached_property
    def is_users(self) -> Mask:
        is_users = partial(python_frames.is_users_function, framework=self.trace.capture.framework)
        return self.is_frame & self.trace.names.classify(self.trace.events.name[self.rows], is_users, bool)

    def holding_most(self, time: Intervals) -> list[int]:
        """An example of each event whose name holds most of `time`, innermost first."""
        events = self.trace.events
        held = time.within(events.start[self.rows], events.end(self.rows))
        rows, held = self.rows[held > 0], held[held > 0]
        totals = sum_by(events.name[rows], held, len(self.trace.names))
        is_large = (totals >= max(_MOST * time.length, 1))[events.name[rows]]
        rows, held = rows[is_large], held[is_large]
        name, firsts = group_numbers(events.name[rows])
        start, end, count = events.start[rows], events.end(rows), len(firsts)
        order = np.lexsort((-held, name))
        example = rows[order[np.searchsorted(name[order], np.arange(count))]]
        # A wrapper that calls itself at many depths has been counted at each.
        holds = covered_by(name, time.before(start), time.before(end), count) >= _MOST * time.length
        order = np.lexsort((example, -events.depth[example], covered_by(name, start, end, count)))
        holders: list[int] = example[order[holds[order]]].tolist()
        return holders

    def blamed(self, holders: list[int]) -> list[int]:
        """Those worth naming: not a wrapper, a framework's own loop, or a frame that merely was open."""
        places, rows = np.searchsorted(self.rows, holders), np.array(holders, int)
        is_kept = (
            ~self.is_loop[places]
            | self.is_users[places]
            | (~self.is_frame[places] & (self.trace.events.role[rows] != int(Role.OPTIMIZER)))
        )
        is_kept |= np.isin(self.trace.events.role[rows], (Role.CHECKPOINT, Role.EVALUATION))
        is_kept &= self.trace.events.role[rows] != int(Role.REQUEST)
        rows = rows[is_kept & ~open_at_start(self.trace, rows)]
        return [row for row in rows.tolist() if not is_anonymous_frame(self.name(row))]

    def culprit(self, blamed: list[int]) -> int:
        """The user's innermost function or label; else the innermost event."""
        places, events = np.searchsorted(self.rows, blamed), self.trace.events
        is_label = (events.kind[blamed] == int(Kind.ANNOTATION)) & ~self.is_loop[places]
        return blamed[int(np.argmax(self.is_users[places] | is_label))]

    def is_beside_the_model(self, row: int) -> bool:
        """Whether it is one of the user's functions, and does not run the model."""
        place = np.searchsorted(self.rows, row)
        return bool(self.is_users[place] and not self.is_loop[place])

    def name(self, row: int) -> str:
        return self.trace.names[self.trace.events.name[row]]

    def function(self, row: int) -> str:
        return python_frames.called_name(self.name(row)) or self.name(row)

    def described(self, blamed: list[int], culprit: int) -> str:
        """The two innermost and the culprit; or the innermost three, if it is among them."""
        shown = blamed[:3] if culprit in blamed[:3] else [*blamed[:2], culprit]
        return joined(", under ", (_shortened(self.name(row)) for row in shown))


def _shortened(name: str) -> str:
    """A frame without its folders, or a built-in without its address. The user's own labels stay whole."""
    if not (called := python_frames.called_name(name)):
        return name
    return called if name.startswith(python_frames.BUILT_IN_PREFIX) else name.rpartition("/")[2]

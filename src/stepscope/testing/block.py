"""A profile made for tests: it holds all of the block's work and no other, or says that it could not."""

import gc

from stepscope.api.run import Run, load
from stepscope.capture.accelerators import available_kind, lazy_submitter
from stepscope.capture.profiler import profile
from stepscope.model.errors import UsageError


class ProfiledBlock(profile):
    _run: Run | None = None
    _resumes_collection = False

    @property
    def run(self) -> Run:
        """What the block recorded."""
        if self._is_started or not self.paths:
            raise UsageError(
                "the run is ready once the `with` block has ended" if self._is_started else self._why_nothing()
            )
        # A test's trace is read once, and should not push the user's own out of the cache.
        self._run = self._run or load(self.paths, cache=False)
        return self._run

    def start(self) -> None:
        if self._torch.autograd._profiler_enabled():
            raise UsageError("another torch.profiler is already running, so this block would record nothing")
        self._synchronise()
        self._run, self.paths = None, []
        # A collection would put an event at a random place among those that the test expects.
        self._resumes_collection = gc.isenabled()
        gc.disable()
        super().start()

    def _finish(self, *, body_failed: bool) -> None:
        try:
            if not body_failed:
                self._synchronise()
        finally:
            super()._finish(body_failed=body_failed)
            if self._resumes_collection:
                gc.enable()

    def _synchronise(self) -> None:
        if submit := lazy_submitter():
            submit()
        if kind := available_kind():
            getattr(self._torch, kind).synchronize()

    def _why_nothing(self) -> str:
        if self._thread is None:
            return "nothing was recorded: use it in a `with` block"
        has_schedule = self._schedule or self._cycle["wait"] or self._cycle["warmup"]
        if has_schedule or self._ranks is not None:
            return super()._why_nothing()
        return "nothing was recorded, since the profiler failed: see its warning"

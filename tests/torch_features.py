"""Marks for the tests of what the oldest torch that we support cannot do."""

import pytest

from stepscope.capture.request_calls import _can_record_all_threads

torch = pytest.importorskip("torch")

needs_gloo_recorder = pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, "_dump_fr_trace"), reason="this torch has no flight recorder for Gloo"
)
needs_all_threads = pytest.mark.skipif(
    torch.__version__ < "2.9" and not _can_record_all_threads(torch), reason="this torch records only one thread"
)
needs_dynamos_records = pytest.mark.skipif(
    torch.__version__ < "2.5", reason="this torch does not say where and why it compiled"
)

"""The pytest plugin. Every start of pytest imports it, so all that it uses is imported on use."""

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import pytest

from stepscope.testing.unrun import watching

if TYPE_CHECKING:
    from stepscope.testing.block import ProfiledBlock


@pytest.fixture(scope="session")
def stepscope_profile(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., "ProfiledBlock"]:
    """`with stepscope_profile() as block:` profiles the block, after which `block.run` is its stepscope.Run.

    It takes the options of `stepscope.profile`, such as `shapes=True`.
    """
    from stepscope.testing.block import ProfiledBlock

    def profile_block(**options: Any) -> ProfiledBlock:
        # Samples differ from run to run, and a test should not.
        return ProfiledBlock(tmp_path_factory.mktemp("stepscope"), **{"sampling": False, **options})

    return profile_block


@pytest.hookimpl(hookwrapper=True)  # the older style of wrapper, since no version of pytest may fail to start for us
def pytest_runtest_call() -> Generator[None, Any, None]:
    with watching() as complaints:
        outcome = yield
    if complaints and outcome.excinfo is None:
        outcome.force_exception(pytest.fail.Exception("\n".join(complaints), pytrace=False))

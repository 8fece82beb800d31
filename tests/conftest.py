import hypothesis
import pytest
from support import CORPUS

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("STEPSCOPE_CACHE_DIR", str(folder))
    return folder


def pytest_runtest_setup(item):
    if item.get_closest_marker("corpus") and not CORPUS.is_dir():
        pytest.skip("the corpus of real traces is not at ../shared/corpus")


@pytest.fixture(scope="module")
def browser():
    """Never skipped: `make test` installs one. It lasts a module, as its event loop would trouble other tests."""
    from playwright.sync_api import sync_playwright
    from web_support import launch

    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def page(browser):
    from web_support import watched_page

    with watched_page(browser) as page:
        yield page

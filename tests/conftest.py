import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _no_cache_of_the_user(tmp_path_factory):
    """For fixtures that outlast a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SATURA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test starts with an empty memo."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SATURA_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def _search_in_this_process(monkeypatch):
    """Workers would not see what a test has patched, and the other cores are busy with other tests."""
    monkeypatch.setattr("satura.search.graph.searchers._ALONE_SECONDS", float("inf"))

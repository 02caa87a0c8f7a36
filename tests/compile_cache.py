"""Keeping the kernels that tests compile out of the user's own cache."""

import pytest


@pytest.fixture(scope="session", autouse=True)
def compile_cache(pytestconfig, tmp_path_factory):
    """Inside pytest's cache if there is one, so that a second run does not compile again."""
    cache = getattr(pytestconfig, "cache", None)
    folder = cache.mkdir("kernels") if cache else tmp_path_factory.mktemp("kernels")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPKIT_CACHE_DIR", str(folder))
        yield folder

import pytest


@pytest.fixture(scope="package", autouse=True)
def fresh_graph_cache(tmp_path_factory):
    """A graph that an earlier run left in AOTAutograd's cache would skip the code under test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("graphs")))
        yield

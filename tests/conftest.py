import pytest


@pytest.fixture(autouse=True)
def private_environment(tmp_path_factory, monkeypatch):
    """Tests use the wheel's SDK, and never the user's cache."""
    monkeypatch.delenv("QNN_SDK_ROOT", raising=False)
    monkeypatch.setenv("QNNCONV_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))

import pytest


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working directory."""
    folder = tmp_path / "my project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder

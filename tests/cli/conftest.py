import pytest

from ..support.cuts import feature_cuts
from ..support.manifests import save


@pytest.fixture
def cuts(tmp_path, monkeypatch):
    """Four cuts in cuts.jsonl and data/a.lcs, under the working directory."""
    monkeypatch.chdir(tmp_path)
    cuts = list(feature_cuts(tmp_path / "data/a", "chunkstore", [100, 110, 120, 130]))
    save(tmp_path / "cuts.jsonl", cuts)
    return cuts

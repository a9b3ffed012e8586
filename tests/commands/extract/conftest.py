import pytest

from lhotse_chunkstore import extract

from ...support.cuts import audio_cuts
from ...support.manifests import save


@pytest.fixture
def cuts(tmp_path):
    """Six cuts with audio, which in.jsonl holds."""
    cuts = list(audio_cuts(tmp_path / "audio", 6))
    save(tmp_path / "in.jsonl", cuts)
    return cuts


@pytest.fixture
def run(tmp_path):
    """Extracts in.jsonl, saved from the cuts if any are given, to out.jsonl and the folder new."""

    def run(cuts=None, **options):
        if cuts is not None:
            save(tmp_path / "in.jsonl", cuts)
        return extract(tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "new", progress=False, **options)

    return run


@pytest.fixture
def arguments(tmp_path):
    """The command line that does the same."""
    return ["extract", tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "new"]

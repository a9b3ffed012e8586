import pytest

from lhotse_chunkstore import migrate

from ..support.manifests import save


@pytest.fixture
def run(tmp_path):
    """Migrates in.jsonl, saved from the cuts if any are given, to out.jsonl and the folder new."""

    def run(cuts=None, **options):
        if cuts is not None:
            save(tmp_path / "in.jsonl", cuts)
        return migrate(tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "new", progress=False, **options)

    return run

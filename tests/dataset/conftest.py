import pytest
from lhotse import Fbank

from lhotse_chunkstore import ChunkStoreWriter

from ..support.cuts import audio_cuts


@pytest.fixture
def extract(tmp_path):
    """Cuts with audio and stored features."""

    def extract(name="feats", count=3, writer=ChunkStoreWriter, extractor=None, **options):
        cuts = audio_cuts(tmp_path / "audio", count, **options)
        return list(
            cuts.compute_and_store_features(
                extractor or Fbank(), tmp_path / name, storage_type=writer, progress_bar=False
            )
        )

    return extract

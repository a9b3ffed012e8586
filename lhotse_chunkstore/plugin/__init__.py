"""What Lhotse sees of our archives: a writer and a reader for each storage type. Importing this registers them."""

from lhotse.features.io import register_reader, register_writer

from .reader import ChunkStoreReader, LosslessChunkStoreReader, RiceChunkStoreReader
from .writer import ChunkStoreWriter, LosslessChunkStoreWriter, RiceChunkStoreWriter

__all__ = ["ChunkStoreReader", "ChunkStoreWriter", "LosslessChunkStoreWriter", "RiceChunkStoreWriter"]

register_reader(ChunkStoreReader)
register_reader(LosslessChunkStoreReader)
register_reader(RiceChunkStoreReader)
register_writer(ChunkStoreWriter)
register_writer(LosslessChunkStoreWriter)
register_writer(RiceChunkStoreWriter)

"""Lhotse's writer and reader. Importing this registers them."""

from lhotse.features.io import register_reader, register_writer

from .reader import ChunkStoreReader, LosslessChunkStoreReader
from .writer import ChunkStoreWriter, LosslessChunkStoreWriter

__all__ = ["ChunkStoreReader", "ChunkStoreWriter", "LosslessChunkStoreWriter"]

register_reader(ChunkStoreReader)
register_reader(LosslessChunkStoreReader)
register_writer(ChunkStoreWriter)
register_writer(LosslessChunkStoreWriter)

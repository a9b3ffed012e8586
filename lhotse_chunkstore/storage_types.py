"""The names under which manifests refer to archives."""

LOSSY = "chunkstore"
LOSSLESS = "chunkstore_lossless"
OURS = (LOSSY, LOSSLESS)

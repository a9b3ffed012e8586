"""The names under which manifests refer to archives."""

LILCOM = "chunkstore"
LOSSLESS = "chunkstore_lossless"
OURS = (LILCOM, LOSSLESS)

"""The names under which manifests refer to archives."""

LILCOM = "chunkstore"
LOSSLESS = "chunkstore_lossless"
RICE = "chunkstore_rice"
OURS = (LILCOM, LOSSLESS, RICE)

"""The names under which manifests refer to archives and their files, and to the members of Shar's tar files."""

LILCOM = "chunkstore"
LOSSLESS = "chunkstore_lossless"
RICE = "chunkstore_rice"
OURS = (LILCOM, LOSSLESS, RICE)

#: The ending of an archive's name.
ARCHIVE_SUFFIX = ".lcs"

#: The type that a cut from Shar is given for an array in a tar file. Journals store it. No manifest on disk has it.
SHAR_MEMBER = "shar_member"

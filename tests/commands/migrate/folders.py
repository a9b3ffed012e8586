from lhotse_chunkstore import Archive


def stored_arrays(tmp_path):
    return sum(len(Archive(path)) for path in (tmp_path / "new").glob("*.lcs"))

"""Manifests as plain data, and the command line."""

import json

from click.testing import CliRunner
from lhotse import CutSet

from lhotse_chunkstore.cli import main

from .data import assert_same_bits


def save(path, cuts):
    CutSet.from_cuts(cuts).to_file(path)
    return path


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def assert_migrated(cuts, manifest):
    """The same cuts in the same order, now in archives, with the same bits."""
    migrated = list(CutSet.from_file(manifest))
    assert [cut.id for cut in migrated] == [cut.id for cut in cuts]
    for old, new in zip(cuts, migrated, strict=True):
        assert new.features.storage_type.startswith("chunkstore")
        assert_same_bits(new.load_features(), old.load_features())


def cli(*arguments, status=0):
    result = CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def findings(*arguments, status=1):
    return json.loads(cli("verify", "--json", *arguments, status=status).stdout)

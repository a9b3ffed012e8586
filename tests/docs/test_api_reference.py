import dataclasses
import inspect
import re

import pytest

import lhotse_chunkstore

from ..support.data import ROOT

PAGE = (ROOT / "docs/reference/api.md").read_text()
SIGNATURES = re.findall(r"^```text\n(\w+)(\(.*?\))\n```", PAGE, re.DOTALL | re.MULTILINE)


def section(name):
    return re.search(rf"^### `{name}`\n(.*?)^#", PAGE, re.DOTALL | re.MULTILINE)[1]


@pytest.mark.parametrize("name", lhotse_chunkstore.__all__)
def test_a_public_name_is_documented(name):
    assert getattr(lhotse_chunkstore, name).__doc__
    assert re.search(rf"`{name}[`(]", PAGE)


@pytest.mark.parametrize(
    "name",
    [
        "Archive",
        "ChunkStoreReader",
        "ChunkStoreWriter",
        "Fbank",
        "PrecomputedWithFallback",
        "RiceChunkStoreWriter",
        "collate_custom_field",
        "migrate",
    ],
)
def test_a_signature_is_the_real_one(name):
    def spelt(parameter):
        if parameter.default is parameter.empty:
            return parameter.name
        default = getattr(parameter.default, "__name__", repr(parameter.default).replace("'", '"'))
        return f"{parameter.name}={default}"

    parameters = inspect.signature(getattr(lhotse_chunkstore, name)).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    assert re.findall(r"\w[^\s,)]*", dict(SIGNATURES)[name]) == [spelt(each) for each in named]


@pytest.mark.parametrize("name", ["HandleStats", "MigrationReport", "Record"])
def test_every_field_of_a_returned_type_is_described(name):
    kind = getattr(lhotse_chunkstore, name)
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else kind._fields
    assert [field for field in fields if f"`{field}`" not in section(name)] == []

"""The reference names everything that is public, and its signatures are the real ones."""

import dataclasses
import inspect
import re
from typing import get_args

import click
import pytest

import lhotse_chunkstore
from lhotse_chunkstore.cli import main
from lhotse_chunkstore.commands.findings import Finding, FindingKind
from lhotse_chunkstore.commands.other_backends import OtherSummary
from lhotse_chunkstore.commands.survey import Summary
from lhotse_chunkstore.commands.verify import VerifyTotals
from lhotse_chunkstore.features.stored import CAUSES

from ..support.data import ROOT

PAGES = {page.name: page.read_text() for page in (ROOT / "docs/reference").glob("*.md")}
API = PAGES["api.md"]
LISTINGS = "".join(re.findall(r"^```text\n(.*?)^```", API, re.DOTALL | re.MULTILINE))
SIGNATURES = dict(re.findall(r"^(\w+)\((.*?)\)$", LISTINGS, re.DOTALL | re.MULTILINE))


def section(page, title):
    return re.search(rf"^## {title}\n(.*?)(?=^## |\Z)", PAGES[page], re.DOTALL | re.MULTILINE)[1]


def fields_of(kind):
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else kind._fields


def not_named(words, text):
    return [word for word in words if f"`{word}`" not in text]


@pytest.mark.parametrize("name", lhotse_chunkstore.__all__)
def test_a_public_name_is_documented(name):
    assert getattr(lhotse_chunkstore, name).__doc__
    assert name in SIGNATURES or re.search(rf"`{name}[`(]", API)


@pytest.mark.parametrize("name", [name for name, parameters in SIGNATURES.items() if parameters != "..."])
def test_a_signature_is_the_real_one(name):
    def spelt(parameter):
        if parameter.default is parameter.empty:
            return parameter.name
        default = getattr(parameter.default, "__name__", repr(parameter.default).replace("'", '"'))
        return f"{parameter.name}={default}"

    parameters = inspect.signature(getattr(lhotse_chunkstore, name)).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    assert re.findall(r"\w[^\s,]*", SIGNATURES[name]) == [spelt(each) for each in named]


@pytest.mark.parametrize(
    ("name", "title"),
    [
        ("ExportReport", "Jobs"),
        ("ExtractionReport", "Jobs"),
        ("HandleStats", "File handles"),
        ("MigrationReport", "Jobs"),
        ("Record", "Archives without a manifest"),
    ],
)
def test_every_field_of_a_returned_type_is_named(name, title):
    assert not_named(fields_of(getattr(lhotse_chunkstore, name)), section("api.md", title)) == []


@pytest.mark.parametrize(
    ("words", "page", "title"),
    [
        (get_args(FindingKind), "commands.md", "verify"),
        (fields_of(Finding), "commands.md", "verify"),
        (fields_of(VerifyTotals), "commands.md", "verify"),
        (fields_of(Summary), "commands.md", "info and ls"),
        (fields_of(OtherSummary), "commands.md", "info and ls"),
        (CAUSES, "loading.md", "Counts"),
    ],
    ids=["kinds", "finding", "totals", "summary", "others", "causes"],
)
def test_every_word_that_a_program_reads_is_named(words, page, title):
    assert not_named(words, section(page, title)) == []


@pytest.mark.parametrize("command", main.commands.values(), ids=list(main.commands))
def test_every_option_is_named_and_has_help(command):
    named = set(re.findall(r"--[\w-]+", "".join(text for name, text in PAGES.items() if name != "performance.md")))
    for option in command.params:
        if isinstance(option, click.Option):
            assert option.help
            assert {each for each in option.opts + option.secondary_opts if each.startswith("--")} <= named


def test_every_environment_variable_is_named():
    sources = [*(ROOT / "lhotse_chunkstore").rglob("*.py"), *ROOT.glob("*.py")]
    used = {name for source in sources for name in re.findall(r"LHOTSE_CHUNKSTORE_\w+", source.read_text())}
    assert used == set(re.findall(r"LHOTSE_CHUNKSTORE_\w+", section("api.md", "Environment variables")))

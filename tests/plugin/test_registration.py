"""The backends are registered whenever Lhotse is imported, and the hook costs nothing until then."""

import sys

import pytest

from ..support.processes import program, python, run
from ..support.versions import needs_lhotse_1_33

REGISTERED = "from lhotse.features.io import get_reader; print(get_reader('chunkstore') is not None)"
NO_HOOK = {"LHOTSE_CHUNKSTORE_NO_HOOK": "1"}


@pytest.mark.slow
@needs_lhotse_1_33("which has the command")
def test_the_stock_command_lists_our_backends():
    listed = run(program("lhotse"), "list-storage-backends").stdout.split()
    assert {"chunkstore", "chunkstore_lossless", "chunkstore_rice"} <= set(listed)


def test_the_hook_imports_only_itself():
    code = "import sys; print(*sys.modules)"
    added = set(python(code).stdout.split()) - set(python(code, env=NO_HOOK).stdout.split())
    assert not added and "lhotse_chunkstore" not in python(code).stdout.split()
    code = "import sys; sys.path[:0] = ['']; import os; old = set(sys.modules); import _lhotse_chunkstore_hook; "
    assert (
        run(sys.executable, "-S", "-c", code + "print(*set(sys.modules) - old)").stdout == "_lhotse_chunkstore_hook\n"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("", "False"),
        ("import lhotse_chunkstore", "True"),
        ("import lhotse, lhotse_chunkstore", "True"),
        ("from lhotse_chunkstore import ChunkStoreWriter", "True"),
    ],
)
def test_with_the_hook_off_only_an_explicit_import_registers(before, expected):
    assert python(f"{before}\n{REGISTERED}", env=NO_HOOK).stdout.strip() == expected


@pytest.mark.slow
def test_looking_for_lhotse_leaves_the_hook_armed_and_lhotse_its_own_loader():
    code = f"""
import importlib.util
importlib.util.find_spec("lhotse")
{REGISTERED}
import lhotse
print(type(lhotse.__loader__).__name__, type(lhotse.__spec__.loader).__name__)
"""
    assert python(code).stdout.split() == ["True", "SourceFileLoader", "SourceFileLoader"]


@pytest.mark.slow
def test_a_broken_install_does_not_break_lhotse():
    done = python(f"import sys; sys.modules['xxhash'] = None\n{REGISTERED}")
    assert done.stdout == "False\n" and "not registered with Lhotse" in done.stderr

"""Past a limit comes a message, also in a process that may use 1 GB."""

import gzip
import json
import os
import resource
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lhotse_chunkstore import ManifestError
from lhotse_chunkstore.manifests import limits
from lhotse_chunkstore.manifests.reader import read_manifest

from ..support import tuning
from ..support.manifests import cli, lines
from ..support.processes import program

MIB = 1 << 20


def capped(*arguments):
    done = subprocess.run(
        [program("lhotse-chunkstore"), *arguments],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9)),
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in done.stderr
    return done


def huge(start, filler, mebibytes, end=b""):
    """A small gzip file of many members."""
    return gzip.compress(start) + gzip.compress(filler * (MIB // len(filler))) * mebibytes + gzip.compress(end)


def laughs(levels):
    anchors = [f"  a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 10)}]" for i in range(levels)]
    return "\n".join(["- a0: &a0 [lol]", *anchors]).encode()


BOMBS = {
    "long.jsonl.gz": (lambda: huge(b'{"id": "', b"x", 3000), "line 1: it is over the limit of 67,108,864 characters"),
    "long.json.gz": (lambda: huge(b'[{"id": "', b"x", 1500), "line 1: it is over the limit of 67,108,864 characters"),
    "blank.json.gz": (lambda: huge(b"[", b" ", 1500, b"]"), "over the limit of 67,108,864 characters"),
    "large.json.gz": (lambda: huge(b"[", b"{}, ", 9000), "over the limit of 2,048 MiB for JSON"),
    "large.yaml.gz": (lambda: huge(b"", b"- a: 10\n", 9000), "over the limit of 256 MiB for YAML"),
    "dense.jsonl.gz": (
        lambda: huge(b'{"id": [', b"[], ", 60, b"[]]}"),
        "over the limit of 2,000,000 lists and objects",
    ),
    # Empty objects take as much memory as empty lists, and the garbage collector does not spend time on them.
    "dense.json.gz": (lambda: huge(b'[{"id": [', b"{}, ", 60, b"{}]}]"), "not enough memory"),
    "deep.jsonl": (lambda: b'{"a": ' * 100_000, "line 1: it is nested over the limit of 200"),
    "deep.json": (lambda: b"[" * 100_000, "line 1: it is nested over the limit of 200"),
    "deep.yaml": (lambda: b"- " * 100_000, "line 1: it is nested over the limit of 200"),
    "laughs.yaml": (lambda: laughs(12), "aliases make the file over the limit of 100 times larger"),
    "spread.yaml": (lambda: laughs(4) + b"\n- b: *a4" * 9999, "aliases make the file over the limit"),
    "endless.yaml": (lambda: b"- &a {id: *a}", "inside its own anchor"),
    "chained.yaml": (
        lambda: "".join(["- a: &a0 []\n"] + [f"- a: &a{i + 1} [*a{i}]\n" for i in range(300)]).encode(),
        "line 200: it is nested over the limit",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BOMBS)
def test_a_manifest_past_a_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    make, message = BOMBS[name]
    Path(name).write_bytes(make())
    done = capped("migrate", name, "out.jsonl", "store")
    assert done.returncode == 2 and name in done.stderr and message in done.stderr
    assert not os.path.exists("out.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize(
    "bad", [lambda: huge(b"", b"x", 1200), lambda: gzip.compress(b"[" * 5000)], ids=["long", "deep"]
)
def test_one_bad_line_can_be_passed(tmp_path, cuts, bad):
    text = Path("cuts.jsonl").read_bytes()
    Path("in.jsonl.gz").write_bytes(gzip.compress(text) + bad() + gzip.compress(b"\n" + text))
    done = capped("migrate", "in.jsonl.gz", "out.jsonl", "store", "--skip-errors")
    assert done.returncode == 1 and "line 5" in done.stderr and len(lines(tmp_path / "out.jsonl")) == 8


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.yaml"])
@pytest.mark.parametrize("output", ["out.jsonl", "out.yaml"])
def test_nesting_up_to_the_limit_is_taken(tmp_path, name, output):
    for depth, status in [(limits.DEEPEST_NESTING, 0), (limits.DEEPEST_NESTING + 1, 2)]:
        item = '{"a": ' * depth + "1" + "}" * depth
        (tmp_path / name).write_text(item if name == "in.jsonl" else f"[{item}]")
        cli("migrate", tmp_path / name, tmp_path / output, tmp_path / "store", status=status)


@pytest.mark.slow
def test_ten_hours_of_word_alignments_are_within_the_limits(tmp_path):
    item = {"id": "a", "alignment": {"word": [["word", i / 3, 0.25, None] for i in range(100_000)]}}
    for name in ("a.jsonl", "a.json", "a.yaml"):
        (tmp_path / name).write_text(json.dumps(item if name == "a.jsonl" else [item]))
        assert [entry.item for entry in read_manifest(str(tmp_path / name))] == [item]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
)


@pytest.mark.slow
@given(
    items=st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=4),
    block=st.integers(1, 40),
    indent=st.sampled_from([None, 1]),
)
def test_a_json_list_is_the_same_wherever_its_blocks_end(tmp_path_factory, items, block, indent):
    path = tmp_path_factory.mktemp("json") / "a.json"
    path.write_text(json.dumps(items, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        tuning.tune(patch.setattr, manifest_block=block)
        assert [entry.item for entry in read_manifest(str(path))] == items
        path.write_text(json.dumps(items, indent=indent)[:-1])
        with pytest.raises(ManifestError, match="not a JSON list"):
            list(read_manifest(str(path)))


@pytest.mark.slow
def test_yaml_merge_keys_and_a_widely_shared_anchor(tmp_path):
    text = "- &first {id: a, shared: &big [" + "1, " * 200 + "]}\n" + "- {<<: *first, id: b, again: *big}\n" * 2000
    (tmp_path / "a.yaml").write_text(text)
    assert [entry.item for entry in read_manifest(str(tmp_path / "a.yaml"))] == yaml.safe_load(text)

import os
import re
import shlex
import sys

import numpy as np
import pytest
from lhotse import CutSet, Fbank, FbankConfig, LilcomHdf5Writer
from lhotse.dataset import K2SpeechRecognitionDataset

from lhotse_chunkstore import Archive, ChunkStoreWriter, FeaturesUnavailableError
from lhotse_chunkstore.codec.engine import NUMPY_KERNEL
from lhotse_chunkstore.codec.table import LILCOM, RICE

from ..support.archives import open_writer, put
from ..support.cuts import audio_cuts
from ..support.data import ROOT, shared
from ..support.processes import run

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, *languages):
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python", "sh")], ids=lambda page: page.name)
def test_a_pages_code_runs_in_order(tmp_path, page):
    cuts = CutSet.from_cuts(cut.with_id(f"utterance-{i}") for i, cut in enumerate(audio_cuts(tmp_path / "audio", 3)))
    cuts.to_file(tmp_path / "audio_cuts.jsonl.gz")
    old = cuts.compute_and_store_features(Fbank(), tmp_path / "old", storage_type=LilcomHdf5Writer, progress_bar=False)
    old.to_file(tmp_path / "old_cuts.jsonl.gz")
    script = ["import subprocess"]
    for language, code in blocks(page, "python", "sh"):
        commands = (
            [f"subprocess.run({shlex.split(line)}, check=True)" for line in code.splitlines()]
            if language == "sh"
            else []
        )
        script += commands or [code]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    run(sys.executable, "-c", "\n".join(script), cwd=tmp_path, env={"PATH": path})


@pytest.mark.parametrize(
    ("name", "codec", "rows"),
    [
        ("format.md", LILCOM, [[1, 1.5, 2], [1.25, 1.75, 2.25]]),
        ("rice.md", RICE, [[1, 1.5, 2, 2.5, 2, 1.5, 1, 0.5]] * 5 + [[1.25, 1.75, 2.25, 2.5, 2.25, 1.75, 1.25, 0.75]]),
    ],
)
def test_the_hex_example_is_what_the_writer_writes(tmp_path, kernel, name, codec, rows):
    page, array = ROOT / "docs/internals" / name, np.float32(rows)
    ((_, listing),) = blocks(page, "hex")
    example = bytes.fromhex("".join(line[:51] for line in listing.splitlines()))
    (tmp_path / "example.lcs").write_bytes(example)
    (record,) = Archive(tmp_path / "example.lcs")
    assert np.array_equal(record.read(), array) and f"`{record.key}`" in page.read_text()
    if kernel != NUMPY_KERNEL or codec is RICE:
        with open_writer(tmp_path / "a.lcs") as writer:
            put(writer, array, "utt", codec=codec)
        assert (tmp_path / "a.lcs").read_bytes() == example


@pytest.mark.slow
def test_icefalls_diff_stops_a_job_whose_archives_are_gone(tmp_path):
    (_, diff), *_ = blocks(ROOT / "docs/reference/loading.md", "diff")
    definitions, option, _ = diff.split(" ...\n")
    module = {"Fbank": Fbank, "FbankConfig": FbankConfig}  # which the recipe has imported
    exec(re.sub(r"(?m)^\+", "", definitions), module)
    (default,) = re.findall(r'(?m)^\+ +default="(.*)"', option)
    dataset = K2SpeechRecognitionDataset(input_strategy=eval(default, module)())
    cuts = audio_cuts(tmp_path, 8).compute_and_store_features(Fbank(), tmp_path / "a", storage_type=ChunkStoreWriter)
    assert len(dataset[cuts]["inputs"]) == 8
    (tmp_path / "a.lcs").unlink()
    with pytest.raises(FeaturesUnavailableError, match="max_failure_rate"):
        dataset[cuts]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.slow
def test_the_demo():
    assert "30 of 30 migrated cuts load the same bits" in run(sys.executable, ROOT / "scripts/demo.py").stdout


@pytest.mark.slow
def test_the_demo_and_training_on_real_speech():
    speech = shared("speech")
    assert "42 of 42 migrated cuts load the same bits" in run(sys.executable, ROOT / "scripts/demo.py", speech).stdout
    done = run(sys.executable, ROOT / "scripts/train_example.py", speech)
    losses = [float(loss) for loss in re.findall(r"loss (\S+),", done.stdout)]
    assert len(losses) == 3 and losses[2] < losses[0] and "'missing': 28" in done.stdout
    assert "falls back" in done.stderr and "cannot reproduce" not in done.stderr


@pytest.mark.parametrize("page", ["docs/internals/architecture.md", "docs/reference/reliability.md", "CONTRIBUTING.md"])
def test_the_files_that_a_page_names_are_there(page):
    package = ROOT / "lhotse_chunkstore"
    names = re.findall(r"`([\w/]+(?:\.(?:py|c|h|sh)|/))`", (ROOT / page).read_text())
    homes = ROOT, package, package / "codec/csrc", ROOT / "tests"
    names = [name for name in names if name != "build/"]  # which the scripts make
    assert names and [name for name in names if not any((home / name).exists() for home in homes)] == []

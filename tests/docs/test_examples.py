import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from lhotse import CutSet, Fbank, LilcomChunkyWriter, LilcomHdf5Writer, Recording

from lhotse_chunkstore import Archive, FeaturesUnavailableError, K2SpeechRecognitionDataset
from lhotse_chunkstore.codec.engine import NUMPY_KERNEL
from lhotse_chunkstore.codec.table import LILCOM, RICE

from ..support.archives import open_writer, put
from ..support.cuts import audio_cuts
from ..support.data import ROOT, shared
from ..support.processes import run

README = ROOT / "README.md"
GUIDE = sorted((ROOT / "docs/guide").glob("*.md"))
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, *languages):
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def with_code(pages):
    pages = [page for page in pages if blocks(page, "python", "sh")]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def run_page(page, folder):
    """Runs the Python blocks in one process, and each shell block in a shell of its own."""
    script = ["import subprocess"]
    for language, code in blocks(page, "python", "sh"):
        script.append(f"subprocess.run(['bash', '-ec', {code!r}], check=True)" if language == "sh" else code)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return run(sys.executable, "-c", "\n".join(script), cwd=folder, env={"PATH": path})


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """All that a new user has: a folder of audio, and icefall's data/fbank with .lca files and their manifests."""
    monkeypatch.chdir(tmp_path)
    Path("audio").mkdir()
    Path("data/fbank").mkdir(parents=True)
    for seed, part in enumerate(["train", "dev"]):
        cuts = audio_cuts(Path("audio"), 4, seconds=(1.5, 4.0), seed=seed)
        for cut in cuts:
            wav = Path(cut.recording.sources[0].source)
            soundfile.write(wav.with_suffix(".flac"), *soundfile.read(wav))
            cut.recording = Recording.from_file(wav.with_suffix(".flac"))
            wav.unlink()
        cuts.compute_and_store_features(
            Fbank(), f"data/fbank/feats_{part}", storage_type=LilcomChunkyWriter, progress_bar=False
        ).to_file(f"data/fbank/cuts_{part}.jsonl.gz")
    Path("data/fbank/.corpus.done").touch()
    return tmp_path


def size_of(pattern):
    return sum(path.stat().st_size for path in Path().glob(pattern))


def features_in(manifest):
    return np.concatenate([cut.load_features() for cut in CutSet.from_file(manifest)])


@pytest.mark.slow
def test_the_readme_runs_and_shrinks_the_features(recipe):
    run_page(README, recipe)
    assert 0 < size_of("data/fbank_rice/*.lcs") < size_of("data/fbank/*.lca")
    old, new = features_in("data/fbank/cuts_train.jsonl.gz"), features_in("data/fbank_rice/cuts_train.jsonl.gz")
    assert np.array_equal(new, np.round(old * 32) / 32)
    assert [cut.num_features for cut in CutSet.from_file("data/new/cuts.jsonl.gz")] == [80] * 8


@pytest.mark.slow
@with_code(GUIDE)
def test_a_page_of_the_guide_runs_in_order(recipe, page):
    run_page(page, recipe)


@pytest.mark.slow
@with_code(page for page in PAGES if page not in [README, *GUIDE])
def test_any_other_page_runs_in_order(tmp_path, page):
    cuts = CutSet.from_cuts(cut.with_id(f"utterance-{i}") for i, cut in enumerate(audio_cuts(tmp_path / "audio", 3)))
    cuts.to_file(tmp_path / "audio_cuts.jsonl.gz")
    old = cuts.compute_and_store_features(Fbank(), tmp_path / "old", storage_type=LilcomHdf5Writer, progress_bar=False)
    old.to_file(tmp_path / "old_cuts.jsonl.gz")
    run_page(page, tmp_path)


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
def test_the_guides_fallback_stops_a_job_whose_features_are_gone(recipe):
    (code,) = [code for _, code in blocks(ROOT / "docs/guide/training.md", "python") if "max_failure_rate" in code]
    cuts = CutSet.from_file("data/fbank/cuts_train.jsonl.gz").to_eager()
    module = {"K2SpeechRecognitionDataset": K2SpeechRecognitionDataset, "cuts": cuts}
    exec(code, module)
    Path("data/fbank/feats_train.lca").unlink()
    assert len(module["dataset"][cuts]["inputs"]) == 4
    with pytest.raises(FeaturesUnavailableError, match="max_failure_rate"):
        module["dataset"][cuts]


@pytest.mark.parametrize(("loading", "on_the_gpu", "share"), [(0, 3, "0%"), (1, 3, "20%")])
def test_the_guides_timer_does_not_count_start_up_or_the_gpus_work(monkeypatch, capsys, loading, on_the_gpu, share):
    (code,) = [code for _, code in blocks(ROOT / "docs/guide/training.md", "python") if "def timed" in code]
    module, spent = {}, [100]
    exec(code.partition("\ndevice = ")[0], module)
    module["time"] = SimpleNamespace(perf_counter=lambda: sum(spent))
    monkeypatch.setattr("torch.cuda.synchronize", lambda device: spent.append(on_the_gpu))
    loader = (spent.append(loading) for _ in range(10))
    assert len(list(module["timed"](loader, SimpleNamespace(type="cuda"), steps=4))) == 4
    assert f" {share} of the time" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def run_demo(*arguments):
    printed = run(sys.executable, ROOT / "scripts/demo.py", *arguments).stdout
    before, after = re.search(r"Before: (\d+) bytes. After: (\d+) bytes", printed.replace(",", "")).groups()
    assert 0 < int(after) < int(before) and "No value moved by more than 0.015625." in printed
    return printed


@pytest.mark.slow
def test_the_demo():
    assert "The audio is synthetic" in run_demo()


@pytest.mark.slow
def test_the_demo_and_training_on_real_speech():
    speech = shared("speech")
    assert "synthetic" not in run_demo(speech)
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


def test_the_pages_that_the_code_names_are_there():
    sources = [path for path in (ROOT / "lhotse_chunkstore").rglob("*") if path.suffix in (".py", ".c", ".h")]
    names = {name for path in sources for name in re.findall(r"docs/[\w/]+\.md", path.read_text())}
    assert names and [name for name in names if not (ROOT / name).exists()] == []

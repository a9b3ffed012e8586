"""``verify``, the loader, the repair, ``migrate`` and ``export`` agree on what is damaged, in every backend.

Each row of STORES meets each row of DAMAGES, and all five must give the verdict that the tables do. So a new backend,
or a new kind of damage, is one row. Only public names are used.
"""

import functools
import io
import itertools
import re
import sys
import zipfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from lhotse import CutSet, Fbank, Features
from lhotse.features import io as lhotse_io
from lhotse.shar import ArrayTarWriter
from lhotse.shar.utils import to_shar_placeholder
from lhotse.utils import fastcopy

from lhotse_chunkstore import ChunkStoreError, PrecomputedWithFallback

from .support.cuts import audio_cuts
from .support.data import assert_same_bits
from .support.manifests import cli, findings, save

pytestmark = pytest.mark.filterwarnings("ignore:.*an array has non-finite values")  # the writer's own

#: The cuts, in order. The first two share a store, and the victim is written last. The third has a store of its own.
IDS = NEIGHBOUR, VICTIM, BYSTANDER = "neighbour", "victim", "bystander"
#: What the loader counts, for each kind of finding from ``verify``.
CAUSES = {
    "missing": "missing",
    "unreadable": "unreadable",
    "truncated": "damaged",
    "corrupt": "damaged",
    "unsupported": "damaged",
    "stale": "overwritten",
    "manifest": "mismatched",
}
#: ``migrate`` and ``export`` give a cause in the words of ``verify``, except that these kinds share only so much.
SYSTEM_WORDS = {"missing": "[Nn]o such file", "unreadable": "Is a directory|not a regular file"}


# Ways to write. Each stores the arrays, and points the cuts' features at them.


def with_lhotses_writer(storage_type, folder, number, cuts, arrays):
    with lhotse_io.get_writer(storage_type)(folder / f"feats-{number}") as writer:
        for cut, array in zip(cuts, arrays, strict=True):
            cut.features.storage_key = writer.write(cut.id, array.copy())  # lilcom overwrites what it is given
            cut.features.storage_path = writer.storage_path


def as_npy_in_memory(storage_type, folder, number, cuts, arrays):
    """Lhotse has no writer for it."""
    for cut, array in zip(cuts, arrays, strict=True):
        np.save(stream := io.BytesIO(), array)
        cut.features.storage_key = stream.getvalue()


def as_a_shard(storage_type, folder, number, cuts, arrays):
    """``to_shar`` would load each cut, and so refuse or mend some damage."""
    tar, compression = folder / f"features.{number:06}.tar", storage_type.removeprefix("shar_")
    with ArrayTarWriter(str(tar), shard_size=None, compression=compression) as writer:
        for cut, array in zip(cuts, arrays, strict=True):
            writer.write(cut.id, array.copy(), cut.features)
            cut.features = to_shar_placeholder(cut.features)
    save(folder / f"cuts.{number:06}.jsonl.gz", cuts)


class UsersReader(lhotse_io.FeaturesReader):
    name = "users_npz"

    def __init__(self, storage_path):
        self._path = storage_path

    def read(self, key, left_offset_frames=0, right_offset_frames=None):
        with open(self._path, "rb") as file:
            if not file.peek(1):  # releases of NumPy differ in what they raise
                raise EOFError("the file is empty")
            return np.load(file)[key][left_offset_frames:right_offset_frames]


def as_a_user_would(storage_type, folder, number, cuts, arrays):
    path = folder / f"feats-{number}.npz"
    np.savez(path, **{cut.id: array for cut, array in zip(cuts, arrays, strict=True)})
    for cut in cuts:
        cut.features.storage_path, cut.features.storage_key = str(path), cut.id


# Ways to do damage.


def with_value(value):
    def spoil(array):
        array[20, 7] = value
        return array

    return spoil


def rewrite(change):
    return lambda file: file.write_bytes(change(file.read_bytes()))


def put_a_folder(file):
    file.unlink()
    file.mkdir()


def without_padding(data):
    """A tar file ends in zeros, and before them in a manifest of one block with its header."""
    return data[: len(data.rstrip(b"\0")) - 1024] if data[257:262] == b"ustar" else data


def flip_a_bit(data):
    return data[:-400] + bytes([data[-400] ^ 1]) + data[-399:]


@dataclass
class Damage:
    #: The kind of finding, unless the backend's row gives another. None if this is no damage.
    kind: str | None
    #: What is stored in place of the victim's array.
    array: Callable = lambda array: array
    #: The start of the victim's features, by the manifest.
    start: float = 0.0
    #: Whether the manifest declares the array as it is stored, and not as the cut needs it.
    declared: bool = False
    #: What happens to the file that holds the victim.
    file: Callable | None = None
    #: Whether the victim gets a key that its store lacks.
    stale_key: bool = False
    #: Whether it takes every array in that file.
    whole_file: bool = False
    #: A pattern for the words that ``verify``, ``migrate``, ``export`` and the strict loader all use for it.
    words: str = ""


DAMAGES = {
    "none": Damage(None),
    "missing file": Damage("missing", file=Path.unlink, whole_file=True),
    "folder for file": Damage("unreadable", file=put_a_folder, whole_file=True),
    "empty file": Damage("truncated", file=rewrite(lambda data: b""), whole_file=True),
    "overwritten file": Damage("corrupt", file=rewrite(lambda data: b"?" * len(data)), whole_file=True),
    "truncated": Damage("truncated", file=rewrite(lambda data: without_padding(data)[:-600])),
    "flipped bit": Damage("corrupt", file=rewrite(flip_a_bit)),
    "stale key": Damage("stale", stale_key=True),
    "too short": Damage("manifest", array=lambda array: array[:-20], words="shape|lies outside its features"),
    "too narrow": Damage("manifest", array=lambda array: array[:, :40], words="shape"),
    "cut starts early": Damage("manifest", start=0.1, words="lies outside its features"),
    "cut ends late": Damage(
        "manifest", array=lambda array: array[:-20], declared=True, words="lies outside its features"
    ),
    "negative start": Damage("manifest", start=-0.1, words="lies outside its features"),
    "NaN": Damage("corrupt", array=with_value(np.nan), words="NaN or infinite"),
    "infinite": Damage("corrupt", array=with_value(-np.inf), words="NaN or infinite"),
    "blown up": Damage("corrupt", array=with_value(1e6), words="blown up"),
}


@dataclass
class Store:
    """How one storage type is written, and how it differs from most in showing damage."""

    #: The file that holds the victim, as a pattern. None if there is no file.
    file: str | None
    #: The damages that do not apply, each with the reason.
    exempt: dict = field(default_factory=dict)
    #: The kind of finding, where the format shows a damage in another way than most.
    kinds: dict = field(default_factory=dict)
    #: More damages that take every array in the file.
    fragile: tuple = ()
    #: How to store the arrays. A type for which Lhotse has no writer needs a function of its own.
    write: Callable = with_lhotses_writer
    #: From the victim's key, one of the same form that the store lacks.
    other_key: Callable = lambda key: f"other-{key}"
    #: YAML is the one format that holds bytes. Shar is given as its folder.
    manifest: str = "cuts.jsonl"
    #: By (check, damage): why that check does not apply.
    out_of_reach: dict = field(default_factory=dict)
    #: The damages at which the loader raises the reader's own error, since that may be a bug of the reader's.
    raised_by_the_loader: tuple = ()


def each(checks, damages, reason):
    return {(check, damage): reason for check in checks.split() for damage in damages}


def corrupt(*damages):
    """For a reader that does not tell these from changed bytes."""
    return dict.fromkeys(damages, "corrupt")


TO_A_FILE = [name for name, damage in DAMAGES.items() if damage.file]
TO_THE_TIMES = [name for name, damage in DAMAGES.items() if damage.start]

NO_CHECKSUM = {"flipped bit": "it has no checksum, and the values may stay ordinary"}
FINITE = dict.fromkeys(["NaN", "infinite"], "its compression holds only finite values")
NO_FILE = dict.fromkeys([*TO_A_FILE, "stale key"], "it has no file, and its key is the array")
IN_STEP = {"stale key": "Shar has no keys"} | dict.fromkeys(TO_THE_TIMES, "Shar's writer sets the features' start to 0")

OURS = {
    "file": "feats-0.lcs",
    "kinds": {"overwritten file": "unsupported"},
    "other_key": lambda key: key[:-8] + "0" * 8,
}
HDF5 = {"file": "feats-0.h5", "kinds": corrupt("empty file", "truncated"), "fragile": ("truncated",)}
KEY_IS_A_FILE = {"stale key": "missing"}
SHAR = {
    "file": "features.000000.tar",
    "kinds": corrupt(*TO_A_FILE),
    "write": as_a_shard,
    "manifest": ".",
    "out_of_reach": each("loader", TO_A_FILE, "CutSet.from_shar raises before there is a batch")
    | each("loader", ["cut ends late"], 'it takes the cut for a segment, and computes none; "too short" stands in')
    | each("repair", DAMAGES, "extract reads no tar file, so to it a shard's features are all absent"),
}
MEMORY = {
    "file": None,
    "manifest": "cuts.yaml",
    "out_of_reach": each(
        "verify migrate export",
        [name for name, damage in DAMAGES.items() if damage.kind],
        "it passes data in memory through unopened, since that can be a pickle",
    ),
}

#: A row's name is its storage type, except for Shar.
STORES = {
    "chunkstore": Store(**OURS),
    "chunkstore_rice": Store(**OURS),
    "chunkstore_lossless": Store(**OURS),
    "lilcom_chunky": Store(
        "feats-0.lca", NO_CHECKSUM | FINITE, {"stale key": "truncated"}, other_key=lambda key: f"9{key}"
    ),
    "lilcom_files": Store(
        "feats-0/*/victim.llc", NO_CHECKSUM | FINITE, KEY_IS_A_FILE | corrupt("empty file", "truncated")
    ),
    "numpy_files": Store("feats-0/*/victim.npy", NO_CHECKSUM, KEY_IS_A_FILE | corrupt("truncated")),
    "numpy_hdf5": Store(**HDF5, exempt=NO_CHECKSUM),
    "lilcom_hdf5": Store(**HDF5, exempt=NO_CHECKSUM | FINITE),
    "chunked_lilcom_hdf5": Store(**HDF5, exempt=NO_CHECKSUM | FINITE),
    "kaldiio": Store(
        "feats-0/feats.ark",
        NO_CHECKSUM | FINITE,
        corrupt("folder for file", "empty file", "truncated"),
    ),
    "shar_numpy": Store(**SHAR, exempt=NO_CHECKSUM | IN_STEP),
    "shar_lilcom": Store(**SHAR, exempt=NO_CHECKSUM | IN_STEP | FINITE),
    "memory_raw": Store(**MEMORY, exempt=NO_FILE),
    "memory_npy": Store(**MEMORY, exempt=NO_FILE, write=as_npy_in_memory),
    "memory_lilcom": Store(**MEMORY, exempt=NO_FILE | FINITE),
    "users_npz": Store(
        "feats-0.npz",
        kinds=corrupt("truncated"),
        fragile=("truncated",),
        write=as_a_user_would,
        raised_by_the_loader=("overwritten file", "truncated", "flipped bit", "stale key"),
    ),
}


@dataclass
class Corpus:
    """A damaged corpus, and the verdict on it."""

    manifest: Path
    cuts: list
    #: By cut: the features of its audio, and what Lhotse read of them before the damage.
    computed: dict
    stored: dict
    damaged: list
    kind: str | None
    words: str

    @property
    def intact(self):
        return [name for name in IDS if name not in self.damaged]

    @property
    def status(self):
        return 1 if self.damaged else 0

    @property
    def needs_an_extractor(self):
        """With the victim's whole file lost, there may be nothing left to prove one."""
        return NEIGHBOUR in self.damaged

    @functools.cached_property
    def findings(self):
        return findings(self.manifest, status=self.status)["findings"]

    def output_in(self, folder):
        return folder / f"out{self.manifest.suffix or '.jsonl'}"

    def load_cuts(self):
        return CutSet.from_cuts(CutSet.from_shar(in_dir=self.manifest) if self.manifest.is_dir() else self.cuts)


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    """Cuts with no features, and those that they should have. Each has the 100 frames that prove an extractor."""
    cuts = audio_cuts(tmp_path_factory.mktemp("audio"), 3, seconds=(1.05, 1.1))
    cuts = [cut.with_id(name) for name, cut in zip(IDS, cuts, strict=True)]
    return cuts, {cut.id: cut.compute_features(Fbank()) for cut in cuts}


def build(folder, audio, name, damage_name):
    backend, damage, computed = STORES[name], DAMAGES[damage_name], audio[1]
    cuts = []
    for cut in audio[0]:
        start = damage.start if cut.id == VICTIM else 0.0
        features = Features("kaldi-fbank", *computed[cut.id].shape, 0.01, 16000, start, cut.duration, name, None, "")
        cuts.append(fastcopy(cut, features=features))
    arrays = [computed[NEIGHBOUR], damage.array(computed[VICTIM].copy()), computed[BYSTANDER]]
    if damage.declared:
        cuts[1].features.num_frames, cuts[1].features.duration = len(arrays[1]), len(arrays[1]) / 100
    backend.write(name, folder, 0, cuts[:2], arrays[:2])
    backend.write(name, folder, 1, cuts[2:], arrays[2:])

    takes_the_file = damage.whole_file or damage_name in backend.fragile
    damaged = [NEIGHBOUR, VICTIM] if takes_the_file and VICTIM not in backend.file else [VICTIM] if damage.kind else []
    kind = backend.kinds.get(damage_name, damage.kind)
    corpus = Corpus(folder / backend.manifest, cuts, computed, {}, damaged, kind, damage.words)
    corpus.stored = {cut.id: cut.load_features() for cut in corpus.load_cuts() if cut.id not in damaged}
    lhotse_io.close_cached_file_handles()

    if damage.file:
        (file,) = folder.glob(backend.file)
        damage.file(file)
    if damage.stale_key:
        cuts[1].features.storage_key = backend.other_key(cuts[1].features.storage_key)
    if not corpus.manifest.is_dir():
        save(corpus.manifest, cuts)
    return corpus


@pytest.fixture(scope="module")
def corpus_for(audio, tmp_path_factory):
    """Builds each corpus once, for all five checks."""
    top = tmp_path_factory.mktemp("corpora")

    @functools.cache
    def built(backend, damage):
        (folder := top / backend / str(list(DAMAGES).index(damage)) / "in").mkdir(parents=True, exist_ok=True)
        return build(folder, audio, backend, damage), folder.parent

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(lhotse_io.READER_BACKENDS, UsersReader.name, UsersReader)
        yield built
    lhotse_io.close_cached_file_handles()


# The five checks. Each may write in its folder.


def assert_close(actual, expected, tolerance):
    assert actual.shape == expected.shape and np.abs(actual - expected).max() < tolerance


def check_verify(corpus, folder):
    assert [(one["name"], one["kind"]) for one in corpus.findings] == [(name, corpus.kind) for name in corpus.damaged]
    text = cli("verify", corpus.manifest, status=corpus.status).stdout
    assert not corpus.words or re.search(corpus.words, text)


def check_loader(corpus, folder):
    cuts = corpus.load_cuts()
    strategy = PrecomputedWithFallback(Fbank() if corpus.needs_an_extractor else None)
    batch, lengths = strategy(cuts)
    counts = {cause: count for cause, count in strategy.counts().items() if count}
    assert counts == Counter("stored" if name in corpus.intact else CAUSES[corpus.kind] for name in IDS)

    strict = PrecomputedWithFallback(strict=True)
    for cut, padded, length in zip(cuts, batch.numpy(), lengths, strict=True):
        if cut.id in corpus.intact:
            assert_same_bits(padded[:length], corpus.stored[cut.id])
            assert_same_bits(strict(CutSet.from_cuts([cut]))[0][0].numpy(), corpus.stored[cut.id])
        else:
            assert_close(padded[:length], corpus.computed[cut.id], 1e-3)
            with pytest.raises(ChunkStoreError, match=f"(?s){cut.id!r}.*({corpus.words})"):
                strict(CutSet.from_cuts([cut]))


def check_repair(corpus, folder):
    """Its status is 0 once all is repaired, so its counts are the verdict."""
    output, options = corpus.output_in(folder), ["--extractor", "kaldi-fbank"] * corpus.needs_an_extractor
    summary = cli("extract", "--missing-only", corpus.manifest, output, folder / "new", "-q", *options).stdout
    assert f" {len(corpus.damaged)} extracted, 0 already there, {len(corpus.intact)} kept as " in summary
    for old, new in zip(corpus.cuts, CutSet.from_file(output), strict=True):
        assert (new.id, new.features == old.features) == (old.id, old.id in corpus.intact)
        if new.id in corpus.intact:
            assert_same_bits(new.load_features(), corpus.stored[new.id])
        else:
            assert_close(new.load_features(), corpus.computed[new.id], 0.02)
    cli("verify", output)


def check_copy(command, options, corpus, folder):
    output = corpus.output_in(folder)
    arguments = [command, corpus.manifest, output, folder / "new", "-q", *options]
    if corpus.damaged:
        assert repr(corpus.damaged[0]) in cli(*arguments, status=2).output
        assert not output.exists()
    cli(*arguments, "--skip-errors", status=corpus.status)

    copies = list(CutSet.from_file(output))
    assert [cut.id for cut in copies] == corpus.intact
    for cut in copies:
        assert_same_bits(cut.load_features(), corpus.stored[cut.id])

    skipped = Path(f"{output}.skipped.txt")
    reasons = skipped.read_text().splitlines() if skipped.exists() else []
    for name, reason, finding in zip(corpus.damaged, reasons, corpus.findings, strict=True):
        cause = SYSTEM_WORDS.get(corpus.kind) or re.escape(finding["message"].rpartition(": ")[2])
        assert cause and re.search(f"{name!r}.*({cause})", reason)
        assert not corpus.words or re.search(corpus.words, reason)


CHECKS = {
    "verify": check_verify,
    "loader": check_loader,
    "repair": check_repair,
    "migrate": functools.partial(check_copy, "migrate", []),
    "export": functools.partial(check_copy, "export", ["--to", "numpy_files"]),
}


def cases():
    for (name, backend), damage, check in itertools.product(STORES.items(), DAMAGES, CHECKS):
        if damage not in backend.exempt and (check, damage) not in backend.out_of_reach:
            yield name, damage, check


@pytest.mark.parametrize(("backend", "damage", "check"), list(cases()))
def test_all_five_give_one_verdict(corpus_for, backend, damage, check):
    corpus, folder = corpus_for(backend, damage)
    (folder / check).mkdir()
    if check == "loader" and damage in STORES[backend].raised_by_the_loader:
        with pytest.raises((ValueError, KeyError, zipfile.BadZipFile)):
            PrecomputedWithFallback(Fbank())(corpus.load_cuts())
    else:
        CHECKS[check](corpus, folder / check)


@pytest.mark.parametrize("backend", ["numpy_hdf5", "lilcom_hdf5", "chunked_lilcom_hdf5"])
def test_a_missing_package_is_named_and_is_no_damage(audio, tmp_path, monkeypatch, backend):
    corpus = build(tmp_path, audio, backend, "none")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "h5py", None)
    for command in (
        "verify cuts.jsonl --bad out.jsonl",
        "migrate cuts.jsonl out.jsonl ours --skip-errors",
        "export cuts.jsonl out.jsonl plain --to numpy_files --skip-errors",
        "extract --missing-only cuts.jsonl out.jsonl new",
    ):
        assert re.search("h5py.*[Ii]nstall", cli(*command.split(), status=2).output)
        assert not Path("out.jsonl").exists()
    with pytest.raises(ChunkStoreError, match="h5py.*[Ii]nstall"):
        PrecomputedWithFallback(Fbank())(corpus.load_cuts())

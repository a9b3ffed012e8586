import functools
import gc
import os

# Tests fork, and run side by side. It has to be set before torch is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, settings
from lhotse import Fbank

from lhotse_chunkstore import ChunkStoreWriter, handle_scope, migrate
from lhotse_chunkstore.codec.engine import ENGINE, available_kernels

from .support import tuning
from .support.cuts import audio_cuts, feature_cuts
from .support.data import ROOT
from .support.manifests import save

# Each Python process that a test starts runs the sitecustomize.py of this folder.
_start_up = str(ROOT / "tests/support/start_up")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _start_up]))

_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=60, derandomize=True, **_common)
settings.register_profile("long", max_examples=3000, **_common)
settings.load_profile("long" if os.environ.get("LONG_RUN") else "quick")


def pytest_collection_finish():
    """Spares the garbage collector from scanning the modules and the collected tests again and again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_handles():
    with handle_scope(64):
        yield


@pytest.fixture
def tune(monkeypatch):
    """Changes sizes and delays until the test ends. support/tuning.py lists them."""
    return functools.partial(tuning.tune, monkeypatch.setattr)


@pytest.fixture(params=available_kernels())
def kernel(request):
    before = ENGINE.kernel_name
    ENGINE.use_kernel(request.param)
    yield request.param
    ENGINE.use_kernel(before)


@pytest.fixture
def cuts(tmp_path, monkeypatch):
    """Four cuts in cuts.jsonl and data/a.lcs, under the working directory."""
    monkeypatch.chdir(tmp_path)
    cuts = list(feature_cuts(tmp_path / "data/a", "chunkstore", [100, 110, 120, 130]))
    save(tmp_path / "cuts.jsonl", cuts)
    return cuts


@pytest.fixture
def extract(tmp_path):
    """Cuts with audio and stored features."""

    def extract(name="feats", count=3, writer=ChunkStoreWriter, extractor=None, **options):
        cuts = audio_cuts(tmp_path / "audio", count, **options)
        return list(
            cuts.compute_and_store_features(
                extractor or Fbank(), tmp_path / name, storage_type=writer, progress_bar=False
            )
        )

    return extract


@pytest.fixture
def run(tmp_path):
    """Migrates in.jsonl, saved from the cuts if any are given, to out.jsonl and the folder new."""

    def run(cuts=None, **options):
        if cuts is not None:
            save(tmp_path / "in.jsonl", cuts)
        return migrate(tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "new", progress=False, **options)

    return run

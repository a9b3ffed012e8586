"""Each row of the table of feature types fits the installed Lhotse, and the table can be asked without it."""

import pytest
from lhotse.features.base import FEATURE_EXTRACTORS

from lhotse_chunkstore.features.extractors import Extractors, guess_extractor
from lhotse_chunkstore.features.kinds import FeatureKind
from lhotse_chunkstore.features.types import FEATURE_TYPES

from ..support.processes import python


def test_each_row_is_a_type_of_lhotses():
    assert set(FEATURE_TYPES) - set(FEATURE_EXTRACTORS) == {"kaldi_native_io"}


@pytest.mark.parametrize("name", [name for name, facts in FEATURE_TYPES.items() if facts.guesses])
def test_a_guess_gives_features_of_its_kind(name):
    if name == "whisper-fbank":
        pytest.importorskip("librosa")
    kind = FeatureKind(name, 257 if "spectrogram" in name else 40, 0.01, 16000)
    assert Extractors(guess_extractor(kind)).own_kind(16000).can_share_batch_with(kind)


@pytest.mark.parametrize("module", ["features.types", "features.precision", "cli"])
def test_neither_lhotse_nor_torch_is_imported(module):
    loaded = python(f"import sys, lhotse_chunkstore.{module}; print(*sys.modules)").stdout.split()
    assert not {"lhotse", "torch"} & set(loaded)

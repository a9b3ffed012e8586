"""Which implementation of Fbank the fallback runs."""

import lhotse
import pytest
from lhotse.features.io import get_writer

from lhotse_chunkstore import Fbank, PrecomputedWithFallback

from ..support.cuts import audio_cuts
from ..support.data import assert_same_bits
from .batches import batch, lost


def computed(strategy, cut, *others):
    features, lengths = batch(strategy, cut, *others)
    return features[0, : lengths[0]].numpy()


@pytest.mark.parametrize("given", [None, lhotse.Fbank(), Fbank()])
@pytest.mark.parametrize(
    ("backend", "expected"),
    [
        *((name, Fbank()) for name in ("chunkstore", "chunkstore_rice", "lilcom_chunky")),
        *((name, lhotse.Fbank()) for name in ("chunkstore_lossless", "numpy_files", "numpy_hdf5")),
    ],
)
def test_it_is_ours_unless_the_features_are_stored_exactly(extract, backend, expected, given):
    cut, intact = extract(count=2, seconds=(1.5, 1.5), writer=get_writer(backend))
    strategy, values = PrecomputedWithFallback(given), cut.compute_features(expected)
    assert_same_bits(computed(strategy, lost(cut), intact), values)
    assert_same_bits(computed(strategy, cut.drop_features(), intact), values)
    assert_same_bits(computed(strategy, cut.drop_features()), values)
    assert strategy.extractor is given if given else type(strategy.extractor) is lhotse.Fbank


def test_it_is_ours_where_nothing_is_stored(tmp_path):
    (cut,) = audio_cuts(tmp_path, 1)
    assert_same_bits(computed(PrecomputedWithFallback(), cut), cut.compute_features(Fbank()))


def test_a_subclass_and_a_replaced_method_are_run_as_they_are(tmp_path):
    (cut,) = audio_cuts(tmp_path, 1)
    replaced = lhotse.Fbank()
    replaced.extract = lambda *given: lhotse.Fbank.extract(replaced, *given) + 1
    for extractor in type("Mine", (lhotse.Fbank,), {})(), replaced:
        assert_same_bits(computed(PrecomputedWithFallback(extractor), cut), cut.compute_features(extractor))

"""The extractor, the precision, and what is saved of them."""

import importlib.util

import numpy as np
import pytest
from lhotse import Fbank, FbankConfig, FeatureExtractor, Mfcc, Spectrogram

import lhotse_chunkstore
from lhotse_chunkstore import Archive, ExtractionError
from lhotse_chunkstore.features.precision import choose_precision
from lhotse_chunkstore.features.settings import ExtractorSettings

from ...support.data import assert_within_half_tick
from ...support.manifests import cli
from .results import Probe, assert_extracted, output

#: A manifest records neither setting, so no guess reproduces them.
UNUSUAL = FbankConfig(low_freq=300, preemph_coeff=0.5)


@pytest.mark.parametrize("name", ["kaldi-mfcc", "Mfcc"])
def test_an_extractor_by_name(tmp_path, cuts, arguments, name):
    cli(*arguments, "--extractor", name)
    assert_extracted(cuts, tmp_path, Mfcc())


def test_an_extractor_from_its_file_and_from_the_saved_one(tmp_path, run, cuts, arguments):
    Fbank(UNUSUAL).to_yaml(tmp_path / "fbank.yaml")
    cli(*arguments, "--extractor", tmp_path / "fbank.yaml")
    assert_extracted(cuts, tmp_path, Fbank(UNUSUAL))
    (saved,) = (tmp_path / "new").glob("*.yaml")
    assert FeatureExtractor.from_yaml(saved).config == UNUSUAL
    assert run(extractor=saved).reused == run(extractor=Fbank(UNUSUAL)).reused == len(cuts)


def test_a_file_as_people_write_it(tmp_path, run, cuts):
    text = "# ours\r\nfeature_type: kaldi-fbank\r\nnum_mel_bins: 40\r\nenergy_floor: 1e-10\r\n"
    (tmp_path / "fbank.yaml").write_bytes(text.encode("utf-8-sig"))
    run(extractor=tmp_path / "fbank.yaml")
    assert_extracted(cuts, tmp_path, Fbank(FbankConfig(num_filters=40)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file.*kaldi-fbank"),
        ("num_filters: 40", "no feature_type"),
        ("feature_type: [", "not valid YAML"),
        ("feature_type: wavelets", "no extractor is registered"),
        ("feature_type: kaldi-fbank\nbins: 40", "cannot be built.*bins"),
        ("feature_type: &a kaldi-fbank\nwindow_type: *a", "alias"),
        ("feature_type: kaldi-fbank\nframe_shift: .nan", "cannot be built"),
        pytest.param("#" * 70_000, "over the limit", id="large"),
    ],
)
def test_a_bad_file_is_named(tmp_path, run, cuts, content, cause):
    if content:
        (tmp_path / "bad.yaml").write_text(content)
    with pytest.raises(ExtractionError, match=f"bad.yaml: .*{cause}"):
        run(extractor=tmp_path / "bad.yaml")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("options", "codec", "tick_power"),
    [
        ({}, "lilcom", -5),
        ({"codec": "rice"}, "rice", -5),
        ({"tick_power": -8}, "lilcom", -8),
        ({"extractor": "kaldi-spectrogram"}, "lossless", None),
        ({"extractor": Probe()}, "lossless", None),
    ],
)
def test_the_precision_is_stated_and_kept(tmp_path, run, cuts, options, codec, tick_power):
    report = run(**options)
    assert (report.codec, report.tick_power) == (codec, tick_power)
    assert (f"{codec} codec at tick power {tick_power}" if tick_power else "losslessly") in report.notes[0]
    (archive,) = (tmp_path / "new").glob("*.lcs")
    assert {record.tick_power for record in Archive(archive)} == {tick_power}
    if tick_power:
        expected = cuts[0].compute_features(lhotse_chunkstore.Fbank())
        assert_within_half_tick(output(tmp_path)[0].load_features(), expected, tick_power)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({"feature_type": "whisper-fbank"}, -7), ({"feature_type": "kaldifeat-fbank", "use_log_fbank": False}, None)],
)
def test_the_tick_for_extractors_that_need_other_packages(fields, expected):
    assert choose_precision(ExtractorSettings.from_fields(fields).type_name, None, None)[0].tick_power == expected


def test_a_lossy_codec_with_no_tick_ruins_nothing(tmp_path, run, cuts):
    report = run(extractor="kaldi-spectrogram", codec="rice")
    assert report.tick_power is None and "the tick that its values need" in report.notes[0]
    expected = cuts[0].compute_features(Spectrogram())
    assert np.median(np.abs(output(tmp_path)[0].load_features() / expected - 1)) < 0.02


@pytest.mark.parametrize(
    ("name", "package"),
    [("spectrogram", "torchaudio"), ("kaldifeat-fbank", "kaldifeat"), ("KaldifeatMfcc", "kaldifeat")],
)
def test_an_extractors_missing_package_is_named(cuts, arguments, name, package):
    if importlib.util.find_spec(package):
        pytest.skip(f"{package} is installed")
    assert package in cli(*arguments, "--extractor", name, status=2).stderr.replace(f"{package}-", "")

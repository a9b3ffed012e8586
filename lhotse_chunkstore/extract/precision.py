"""Picks the codec and the tick for a type of features. docs/recipes.md gives the reasons."""

from typing import NamedTuple

from ..codec.layout import DEFAULT_TICK_POWER, check_tick_power
from ..codec.table import LILCOM, LOSSLESS, codec_named
from ..dataset.settings import ExtractorSettings

#: Natural logarithms, and their cosine transforms.
_NATURAL_LOGS = (
    "kaldi-fbank",
    "fbank",
    "kaldifeat-fbank",
    "kaldi-log-spectrogram",
    "kaldi-mfcc",
    "mfcc",
    "kaldifeat-mfcc",
)
#: Whisper's tick is from a measurement. Librosa's logarithms are to base 10, so they need a tick 2.3 times as fine.
_TICK_POWERS = dict.fromkeys(_NATURAL_LOGS, DEFAULT_TICK_POWER) | {"whisper-fbank": -7, "librosa-fbank": -7}


class Precision(NamedTuple):
    #: Its name, which is all that a worker needs of it.
    codec: str
    #: None if the codec is lossless.
    tick_power: int | None

    def __str__(self) -> str:
        if self.tick_power is None:
            return "losslessly"
        return f"with the {self.codec} codec at tick power {self.tick_power}, to within {2.0**self.tick_power / 2:.6g}"


def check_choice(codec: str | None, tick_power: int | None) -> None:
    is_lossless = codec is not None and not codec_named(codec).lossy
    if tick_power is not None:
        check_tick_power(tick_power)
        if is_lossless:
            raise ValueError("tick_power does not go with codec='lossless', which keeps every bit.")


def choose_precision(
    settings: ExtractorSettings, codec: str | None, tick_power: int | None, stored: Precision | None = None
) -> tuple[Precision, str]:
    """Also returns a sentence that says what was chosen. ``stored`` is that of the features that are being repaired."""
    fields = settings.fields()
    feature_type = str(fields["feature_type"])
    suited = _TICK_POWERS.get(feature_type) if fields.get("use_log_fbank", True) else None
    reason = ""
    if codec is None and tick_power is None and stored:
        (codec, tick_power), reason = stored, ", like the others"
    elif codec is None and tick_power is None:
        codec = LOSSLESS.name if suited is None else LILCOM.name
        reason = ", since no tick is known to suit them" if suited is None else ", which suits their type"
    if codec == LOSSLESS.name:
        precision = Precision(codec, None)
    else:
        given = suited if tick_power is None else int(tick_power)
        precision = Precision(codec or LILCOM.name, DEFAULT_TICK_POWER if given is None else given)
    return precision, f"The {feature_type} features are stored {precision}{reason}."

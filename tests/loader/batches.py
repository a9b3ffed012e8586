import os
import random

import numpy as np
import torch
from lhotse import CutSet
from lhotse.utils import fastcopy

from ..support.archives import damage


def batch(strategy, *cuts):
    return strategy(CutSet.from_cuts(cuts))


def counted(strategy):
    return {cause: count for cause, count in strategy.counts().items() if count}


def broken(cut):
    damage(cut.features.storage_path, cut.features.storage_key)
    return cut


def lost(cut):
    """Its features are in a file that is not there, and is a neighbour of its own."""
    stem, suffix = os.path.splitext(cut.features.storage_path)
    return fastcopy(cut, features=fastcopy(cut.features, storage_path=f"{stem}-404{suffix}"))


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def generators():
    """The states of the three generators, in a form that compares."""
    _, keys, *rest = np.random.get_state()
    return random.getstate(), keys.tobytes(), rest, torch.get_rng_state().numpy().tobytes()

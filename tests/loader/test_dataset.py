"""Our K2SpeechRecognitionDataset beside Lhotse's, by itself and in loaders."""

import copy
import inspect
import logging
import pickle
import random
from concurrent.futures import ProcessPoolExecutor

import lhotse.dataset
import numpy as np
import pytest
import torch
from lhotse import CutSet, Fbank, LilcomChunkyWriter
from lhotse.dataset import (
    AudioSamples,
    CutConcatenate,
    CutMix,
    DynamicCutSampler,
    IterableDatasetWrapper,
    OnTheFlyFeatures,
    PrecomputedFeatures,
    SimpleCutSampler,
    SpecAugment,
)
from torch.utils.data import DataLoader

from lhotse_chunkstore import K2SpeechRecognitionDataset, PrecomputedWithFallback
from lhotse_chunkstore.loader import memory

from .batches import counted, generators, seed_all

BOTH = lhotse.dataset.K2SpeechRecognitionDataset, K2SpeechRecognitionDataset
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


@pytest.fixture
def cuts(extract):
    return CutSet.from_cuts(extract(count=6, writer=LilcomChunkyWriter))


def augmentation():
    return SpecAugment(time_warp_factor=20)


def like_icefall(dataset_class, cuts):
    return dataset_class(True, [CutMix(cuts, preserve_id=True)], [augmentation()])


def assert_same(batch, expected):
    assert batch.keys() == expected.keys() and list(batch["supervisions"]) == list(expected["supervisions"])
    torch.testing.assert_close(batch["inputs"], expected["inputs"], rtol=0, atol=3e-3)
    for name, value in expected["supervisions"].items():
        if name == "cut":
            assert [cut.id for cut in batch["supervisions"][name]] == [cut.id for cut in value]
        elif name == "text":
            assert batch["supervisions"][name] == value
        else:
            torch.testing.assert_close(batch["supervisions"][name], value)


def assert_agree(lhotses, ours, cuts, seed=0):
    seed_all(seed)
    expected, expected_generators = lhotses[cuts], generators()
    seed_all(seed)
    assert_same(ours[cuts], expected)
    assert generators() == expected_generators


def lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "lhotse_chunkstore"]


def test_it_takes_lhotses_arguments():
    lhotses, ours = (list(inspect.signature(each).parameters) for each in BOTH)
    assert ours == lhotses and issubclass(BOTH[1], BOTH[0])


def test_icefalls_batches_and_generators_are_lhotses(cuts, kernel):
    lhotses, ours = (like_icefall(each, cuts) for each in BOTH)
    for seed in range(3):
        assert_agree(lhotses, ours, cuts, seed)
    assert counted(ours.input_strategy).keys() == {"stored"}
    assert type(lhotses.input_strategy) is PrecomputedFeatures


def test_cuts_with_several_supervisions(cuts):
    datasets = [each(False, [CutConcatenate(duration_factor=3)], [augmentation()]) for each in BOTH]
    assert_agree(*datasets, cuts)
    assert len(datasets[1][cuts]["inputs"]) < len(cuts)


def test_lhotses_strategy_is_replaced_with_its_workers_and_each_dataset_counts_its_own(cuts):
    strategy = K2SpeechRecognitionDataset(input_strategy=PrecomputedFeatures(3, ProcessPoolExecutor)).input_strategy
    assert (type(strategy), strategy.num_workers, strategy._pool_type) == (
        PrecomputedWithFallback,
        3,
        ProcessPoolExecutor,
    )
    train, valid = K2SpeechRecognitionDataset(), K2SpeechRecognitionDataset()
    train[cuts]
    assert (counted(train.input_strategy), counted(valid.input_strategy)) == ({"stored": 6}, {})


class Halved(PrecomputedFeatures):
    def __call__(self, cuts):
        features, lengths = super().__call__(cuts)
        return features / 2, lengths


@pytest.mark.parametrize(
    "make", [Halved, lambda: OnTheFlyFeatures(Fbank()), lambda: PrecomputedWithFallback(strict=True)]
)
def test_another_strategy_is_left_alone(cuts, make):
    strategy = make()
    lhotses, ours = (each(input_transforms=[augmentation()], input_strategy=strategy) for each in BOTH)
    assert_agree(lhotses, ours, cuts)
    assert ours.input_strategy is strategy


class Doubled(SpecAugment):
    def forward(self, *args, **kwargs):
        return 2 * super().forward(*args, **kwargs)


@pytest.mark.parametrize(
    "transforms",
    [
        [Doubled()],
        [augmentation(), augmentation()],
        [augmentation(), lambda features, supervision_segments: features + 1],
        [lambda features, supervision_segments: features.double(), augmentation()],
        [lambda features, supervision_segments: features.requires_grad_() * 2, augmentation()],
        [lambda features, supervision_segments: features[:, :, ::2], augmentation()],
    ],
)
def test_any_chain_of_transforms(cuts, transforms):
    assert_agree(*(each(input_transforms=transforms) for each in BOTH), cuts)


def test_audio_is_refused_as_lhotse_refuses_it(cuts):
    with pytest.raises(AssertionError, match="SpecAugment only supports"):
        K2SpeechRecognitionDataset(input_transforms=[augmentation()], input_strategy=AudioSamples())[cuts]


def test_a_tensor_that_someone_else_keeps_is_not_changed(cuts):
    plain, lengths = PrecomputedFeatures()(cuts.sort_by_duration())
    kept = [plain.clone()]

    class Cached(PrecomputedFeatures):
        def __call__(self, cuts):
            return kept[0], lengths

    def keep(features, supervision_segments):
        kept.append(features)
        return features

    K2SpeechRecognitionDataset(input_transforms=[augmentation()], input_strategy=Cached())[cuts]
    K2SpeechRecognitionDataset(input_transforms=[keep, augmentation()])[cuts]
    assert [torch.equal(each, plain) for each in kept] == [True, True]


def test_our_own_batch_is_augmented_where_it_was_decoded(cuts, monkeypatch):
    arrays, empty_features = [], memory.empty_features
    monkeypatch.setattr(memory, "empty_features", lambda *shape: arrays.append(empty_features(*shape)) or arrays[-1])
    inputs = K2SpeechRecognitionDataset(input_transforms=[SpecAugment(p=1)])[cuts]["inputs"]
    assert [array.ctypes.data for array in arrays] == [inputs.data_ptr()]
    assert not torch.equal(inputs, K2SpeechRecognitionDataset()[cuts]["inputs"])


def test_it_follows_later_changes(cuts):
    transform = augmentation()
    transforms = [transform]
    lhotses, ours = (each(input_transforms=transforms) for each in BOTH)
    changes = [
        lambda: setattr(transform, "p", 0),
        lambda: transform.load_state_dict({"p": 1, "time_warp_factor": 5, "num_feature_masks": 4}),
        lambda: ours.input_transforms.append(SpecAugment(frames_mask_size=3)),
        lambda: transform.register_forward_hook(lambda module, inputs, output: -output),
    ]
    for change in changes:
        assert_agree(lhotses, ours, cuts)
        change()
    assert_agree(lhotses, ours, cuts)
    assert ours.input_transforms is transforms and transforms[0] is transform


def test_a_subclass_is_neither_copied_nor_finalised_for_a_batch(cuts):
    calls = []

    class Careful(K2SpeechRecognitionDataset):
        def __getstate__(self):
            calls.append("pickled")

        def __del__(self):
            calls.append("finalised")

    ours = like_icefall(Careful, cuts)
    assert_agree(like_icefall(BOTH[0], cuts), ours, cuts)
    assert calls == []


def test_another_subclass_of_lhotses_keeps_its_state_behind_ours(cuts):
    class Counting(BOTH[0]):
        batches = 0

        def __getitem__(self, cuts):
            self.batches += 1
            return super().__getitem__(cuts)

    ours = like_icefall(type("Both", (K2SpeechRecognitionDataset, Counting), {}), cuts)
    assert_agree(like_icefall(BOTH[0], cuts), ours, cuts)
    assert ours.batches == 1 and counted(ours.input_strategy).keys() == {"stored"}


def test_the_proof_of_an_extractor_that_draws_leaves_the_generators_alone(cuts):
    draws = []

    class Drawing(Fbank):
        def extract(self, *args):
            draws.append((random.random(), np.random.random(), torch.rand(1)))
            return super().extract(*args)

    ours = K2SpeechRecognitionDataset(False, [], [augmentation()], PrecomputedWithFallback(Drawing()))
    assert_agree(BOTH[0](False, [], [augmentation()]), ours, cuts)
    assert draws


class Reporting(K2SpeechRecognitionDataset):
    def __getitem__(self, cuts):
        batch = super().__getitem__(cuts)
        return batch | {"was_shared": batch["inputs"].is_shared()}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda dataset: pickle.loads(pickle.dumps(dataset))])
def test_a_subclass_can_be_copied_and_pickled(cuts, duplicate):
    ours = duplicate(like_icefall(Reporting, cuts))
    seed_all(0)
    batch = ours[cuts]
    assert batch.pop("was_shared") is False
    seed_all(0)
    assert_same(batch, like_icefall(BOTH[0], cuts)[cuts])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "replaced PrecomputedFeatures by PrecomputedWithFallback."),
        ({"input_transforms": [SpecAugment()]}, "PrecomputedWithFallback, and SpecAugment by a faster one."),
        ({"input_transforms": [Doubled()], "input_strategy": Halved()}, "replaced nothing, and loads through Halved."),
    ],
)
def test_it_logs_one_line_when_first_used(cuts, caplog, options, expected):
    caplog.set_level(logging.INFO)
    dataset = K2SpeechRecognitionDataset(**options)
    assert lines(caplog) == []
    dataset[cuts], dataset[cuts]
    (line,) = lines(caplog)
    assert line.endswith(expected)


def epochs(dataset, cuts, **options):
    torch.manual_seed(1)
    sampler = SimpleCutSampler(cuts, max_cuts=2)
    loader = DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=2, **options)
    return [batch for _ in range(2) for batch in loader]


@pytest.mark.slow
@pytest.mark.parametrize(("start", "persistent"), [("fork", False), ("fork", True), ("spawn", True)])
def test_workers_give_lhotses_batches_in_shared_memory_and_log_once(cuts, tmp_path, caplog, start, persistent):
    caplog.set_level(logging.INFO)
    handler, dataset = logging.FileHandler(tmp_path / "log"), like_icefall(Reporting, cuts)
    logging.root.addHandler(handler)
    try:
        batches = epochs(dataset, cuts, multiprocessing_context=start, persistent_workers=persistent)
    finally:
        logging.root.removeHandler(handler)
        handler.close()
    expected = epochs(like_icefall(BOTH[0], cuts), cuts, multiprocessing_context="fork", persistent_workers=persistent)
    assert [batch.pop("was_shared") for batch in batches] == [True] * 6
    for pair in zip(batches, expected, strict=True):
        assert_same(*pair)
    assert (tmp_path / "log").read_text().count("replaced PrecomputedFeatures") == 1
    assert dataset.input_strategy.counts()["stored"] > 12


def centre(features, supervision_segments):
    return features - features.mean()


@pytest.mark.slow
@pytest.mark.parametrize("sharing", ["file_descriptor", "file_system"])
@pytest.mark.parametrize("transforms", [[], [centre, augmentation()]])
def test_other_batches_are_built_in_shared_memory_too(cuts, sharing, transforms):
    if sharing not in torch.multiprocessing.get_all_sharing_strategies():
        pytest.skip(f"torch has no {sharing} sharing here")
    options = {"worker_init_fn": lambda _: torch.multiprocessing.set_sharing_strategy(sharing)}
    options["multiprocessing_context"] = "fork"
    batches, expected = (epochs(each(input_transforms=transforms), cuts, **options) for each in (Reporting, BOTH[0]))
    assert all(batch.pop("was_shared") for batch in batches)
    for pair in zip(batches, expected, strict=True):
        assert_same(*pair)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(IterableDatasetWrapper, "state_dict"), reason="needs Lhotse 2's checkpoints")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_checkpointed_loader_carries_on_where_it_stopped(cuts, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def loader(dataset_class):
        wrapper = IterableDatasetWrapper(dataset_class(return_cuts=True), DynamicCutSampler(cuts, max_cuts=1))
        return stateful.StatefulDataLoader(wrapper, batch_size=None, num_workers=workers)

    first, second = loader(K2SpeechRecognitionDataset), loader(K2SpeechRecognitionDataset)
    batches = [batch for _, batch in zip(range(3), first, strict=False)]
    second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
    for pair in zip([*batches, *second], loader(BOTH[0]), strict=True):
        assert_same(*pair)

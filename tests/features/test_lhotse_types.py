"""What lhotse_types declares to mypy is there in the installed Lhotse."""

import ast
import inspect

import lhotse
import pytest

from lhotse_chunkstore.features import lhotse_types

CLASSES = {
    node.name: node for node in ast.walk(ast.parse(inspect.getsource(lhotse_types))) if isinstance(node, ast.ClassDef)
}


def declarations(class_name):
    """The attributes and methods of a declared class, with those of its declared bases."""
    node = CLASSES[class_name]
    inherited = [each for base in node.bases if base.id in CLASSES for each in declarations(base.id)]
    return inherited + [each for each in node.body if isinstance(each, (ast.AnnAssign, ast.FunctionDef))]


@pytest.mark.parametrize("class_name", [name for name in CLASSES if not name.startswith("_")])
def test_each_declared_member_exists(extract, class_name):
    (cut,) = extract(count=1)
    mix = cut.pad(duration=5)
    examples = {
        "DataCut": cut,
        "Extractor": lhotse.Fbank(),
        "Features": cut.features,
        "MixedCut": mix,
        "MixTrack": mix.tracks[0],
        "PaddingCut": mix.tracks[1].cut,
        "Recording": cut.recording,
    }
    example = examples[class_name]
    assert class_name == "Extractor" or isinstance(example, getattr(lhotse_types, class_name))
    for node in declarations(class_name):
        if isinstance(node, ast.AnnAssign):
            assert hasattr(example, node.target.id)
        elif node.decorator_list:  # a property
            assert hasattr(example, node.name)
        else:
            parameters = {each.arg for each in node.args.args + node.args.kwonlyargs} - {"self"}
            assert parameters <= set(inspect.signature(getattr(example, node.name)).parameters)

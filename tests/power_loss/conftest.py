import contextlib

import pytest

from ..support.disk import Disk


@pytest.fixture
def root(tmp_path):
    """The folder that loses power. The rest of ``tmp_path`` does not."""
    return tmp_path / "disk"


@pytest.fixture
def disk(root):
    with contextlib.closing(Disk(root)) as disk:
        yield disk

import pytest

from tests.support.commands import Folder


@pytest.fixture
def folder(tmp_path, server):
    return Folder(tmp_path, server)

import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    """Unpacks what version 0.1.0 wrote into the test's working folder."""
    shutil.unpack_archive(Path(__file__).with_name("0.1.0.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)

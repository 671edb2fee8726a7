import pytest

from ssd_lightning.cli.main import run
from tests.helpers import TINY


@pytest.fixture(scope="package")
def trained(tmp_path_factory):
    """A tiny detector that has learnt something of the generated shapes, with its ONNX file in `onnx/`."""
    out = tmp_path_factory.mktemp("trained")
    longer = "trainer.max_epochs=4", "trainer.limit_train_batches=1.0", "trainer.limit_val_batches=1.0"
    assert run(["train", *TINY, *longer, "anchors.grids=[5,3]", "trainer.precision=32", f"out={out}"]) == 0
    assert run(["export", f"checkpoint={out}", f"out={out / 'onnx'}"]) == 0
    return out

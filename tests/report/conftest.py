import pytest

from ssd_lightning.cli.main import run
from tests.helpers import TINY, voc_object, write_voc

CLASSES = ("<b>x</b>", "=1+1", "</script>'\"")


@pytest.fixture(scope="package")
def swept(tmp_path_factory):
    """Two seeds of four variants, one of which diverges, on classes with awkward names."""
    folder = tmp_path_factory.mktemp("swept")
    names = [name.replace("<", "&lt;") for name in CLASSES]
    images = {str(n): voc_object((1 + n, 1, 50 + n, 60), names[n % 3]) for n in range(24)}
    write_voc(folder / "voc", images, train=list(images)[:16], val=list(images)[16:])
    keys = "anchors.k=1,3", "optimizer.lr=0.01,1e30", "seed=0,1", "trainer.gradient_clip_val=null"
    assert run(["train", "-m", *TINY, f"data.root={folder / 'voc'}", *keys, f"out={folder / 'sweep'}"]) == 1
    return folder / "sweep"

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import TINY, metrics, table, voc_object, write_voc


def test_an_image_is_followed_through_a_trained_detector(ssd):
    cat = voc_object((1, 1, 50, 40), "$x$ 猫")
    write_voc(Path("voc"), {"a": cat * 2, "empty": "", "other": cat}, train="a", val=["empty", "other"])
    ssd("train", *TINY, "data.root=voc", "augment=ssd", "out=run")
    ssd("explain", "checkpoint=run", "split=train", "image=a.jpg", "score=0.01", "out=o")
    names = ["1-default-boxes", "2-matches", "3-decoded", "4-nms", "augmented"]
    assert [path.stem for path in sorted(Path("o").glob("*.png"))] == names
    assert all(np.asarray(Image.open(path)).std() > 10 for path in Path("o").glob("*.png"))
    assert "zoom_out" in Path("o/config.yaml").read_text()
    assert "image=2007_000027 is not" in ssd("explain", "checkpoint=run", "image=2007_000027", status=2).err
    assert metrics("o")["objects"] == 2 <= metrics("o")["positives"]
    assert "checkpoint=RUN" in ssd("explain", *TINY, "data.root=voc", "image=empty", "out=untrained").out
    assert "such as empty" in ssd("explain", "checkpoint=run", "image=b", status=2).err


def test_the_rate_finder_suggests_a_tenth_of_the_rate_with_the_lowest_loss(ssd):
    said = ssd("lr", *TINY, "steps=30", "out=o").out
    rows = table("o/lr.csv")
    lowest = min(rows, key=lambda row: float(row["smoothed"]))
    assert metrics("o")["lr"] == pytest.approx(float(lowest["lr"]) / 10, rel=0.05)
    assert float(lowest["smoothed"]) < 0.8 * float(rows[0]["smoothed"])
    assert f"optimizer.lr={metrics('o')['lr']:g}" in said
    assert Path("o/lr.png").exists()

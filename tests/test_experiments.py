"""The studies' commands run, on a tiny model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ssd_lightning.model import DefaultBoxes
from ssd_lightning.training import builders
from tests.helpers import TINY, composed, table, voc_object, write_voc

EXPERIMENTS = Path(__file__).parents[1] / "experiments"
SMALL = [text for text in TINY if not text.startswith("anchors")] + ["seed=0", "trainer.max_epochs=1"]


def with_ssd():
    return os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


@pytest.mark.parametrize(
    ("choice", "boxes"),
    [("layers5", 8764), ("layers4", 8942), ("layers3", 9864), ("layers2", 9025), ("layers1", 8664)],
)
def test_the_papers_ablations_have_its_numbers_of_boxes(choice, boxes):
    assert (
        len(DefaultBoxes(builders.build_recipe(composed("experiment=ssd300", f"anchors=ssd300_{choice}")).anchors))
        == boxes
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("study", "result", "rows"),
    [
        ("grids", "report/variants.csv", 20),
        ("paper", "keep/variants.csv", 8),
        ("matchers", "atss/variants.csv", 3),
        ("fitted", "steel/variants.csv", 2),
        ("defaults", "raccoons/variants.csv", 6),
        ("pruned", "report/variants.csv", 2),
        ("shortcuts", "comparison/comparison.csv", 6),
    ],
)
def test_a_study_runs_to_its_table(voc_mini, tmp_path, study, result, rows):
    data = [voc_mini] * (3 if study in ("fitted", "defaults") else 1)
    if study == "fitted":
        objects = voc_object((1, 1, 9, 70), "scratches") + voc_object((30, 9, 50, 60), "inclusion")
        data[2] = write_voc(tmp_path / "defects", dict.fromkeys("abcde", objects))
    command = [EXPERIMENTS / "studies" / study / "run.sh", *data, tmp_path, *SMALL]
    if study == "shortcuts":  # it sets a pretrained backbone's rate
        command += ["backbone.name=mobilenetv2_100.ra_in1k", "backbone.pretrained=true"]
    if study == "paper":  # whose head has a width for each extra level
        command += ["head.channels=[8]"]
    if study == "pruned":  # whose detector has to find something
        command += ["backbone.name=vit_small_patch14_dinov2.lvd142m", "backbone.pretrained=true", "data.size=56"]
        command += ["trainer.limit_train_batches=1.0", "trainer.max_epochs=6", "head.channels=32"]
    subprocess.run(command, env=with_ssd(), check=True)
    assert len(table(tmp_path / result)) == rows


@pytest.mark.slow
def test_the_faithful_ablations_pass_every_check(tmp_path):
    for year in ("VOC2007", "VOC2012"):
        write_voc(tmp_path / year, dict.fromkeys("abcd", voc_object((1, 1, 50, 50))), trainval="abc", test="d")
    command = [
        EXPERIMENTS / "studies/paper/faithful.sh",
        tmp_path,
        tmp_path / "o",
        "backbone.pretrained=false",
        "dry_run=true",
    ]
    assert re.findall(r"Trainings: (\d+)", subprocess.check_output(command, env=with_ssd(), text=True)) == ["2", "12"]

from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image

from ssd_lightning.analysis.dropped_grids import KeepsPredictions
from ssd_lightning.analysis.prune import PruningStep, count_boxes, removal_order, smallest_within, with_only
from ssd_lightning.cli.main import run
from ssd_lightning.inference.checkpoint import Checkpoint, head_of
from ssd_lightning.model import NMS, Anchors, DefaultBoxes
from ssd_lightning.training.fine_tuning import load_head
from tests.helpers import TINY, metrics, table

SPEC = Anchors([4, 2, 1], k=[2, 3, 1], steps=[0.25, 0.4, 1.0])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    longer = "trainer.max_epochs=4", "trainer.limit_train_batches=1.0", "trainer.limit_val_batches=1.0"
    assert (
        run(["train", *TINY, *longer, "anchors.grids=[8,5,3]", "anchors.k=2", "trainer.precision=32", f"out={out}"])
        == 0
    )
    return out


def test_pruned_anchors_are_the_kept_rows_of_the_whole_ones():
    shapes = frozenset([2, 4, 5])
    pruned = with_only(SPEC, shapes)
    assert (pruned.cells, count_boxes(SPEC, shapes)) == ([(2, 2), (1, 1)], 9)
    kept = torch.isin(SPEC.shape_of_boxes(), torch.tensor(list(shapes)))
    torch.testing.assert_close(pruned.boxes(), SPEC.boxes()[kept], atol=1e-3, rtol=0)


def test_the_shape_that_loses_least_for_each_box_goes_first_but_not_both_of_two_twins():
    def score(shapes):  # shapes 0 and 1 have 16 boxes each, 2 to 4 have four, and 5 has one
        return 32 * bool(shapes & {0, 1}) + sum({2: 1, 3: 2, 4: 4, 5: 3}.get(shape, 0) for shape in shapes)

    order = removal_order(SPEC, score, lambda shapes: True)
    assert [sorted(shapes) for shapes in order[1:]] == [[1, 2, 3, 4, 5], [1, 3, 4, 5], [1, 4, 5], [1, 5], [5]]
    assert removal_order(SPEC, score, lambda shapes: {2, 3} <= shapes)[-1] == {2, 3}


def test_a_set_is_chosen_only_if_the_other_half_confirms_it():
    scores = [(0.5, 0.6), (0.49, 0.6), (0.52, 0.598), (0.53, 0.58), (0.4, 0.6)]
    front = [PruningStep(frozenset([index]), *pair) for index, pair in enumerate(scores)]
    assert smallest_within(front, 0.005) is front[2]


def test_nms_on_some_candidates_is_nms_without_the_other_boxes():
    generator = torch.Generator().manual_seed(0)
    corner = 0.5 * torch.rand(3, 40, 2, generator=generator)
    boxes, scores = torch.cat([corner, corner + 0.4], dim=2), torch.rand(3, 40, 2, generator=generator)
    nms, is_kept = NMS(score=0.3), torch.arange(40) % 3 == 0
    candidates = nms.select(boxes, scores)
    found = nms.survivors(candidates.only(is_kept[candidates.anchor_idxs])).without_padding()
    expected = nms(boxes, scores * is_kept[:, None])
    torch.testing.assert_close(
        (found.boxes, found.scores, found.image), (expected.boxes, expected.scores, expected.image)
    )


@pytest.mark.parametrize("shapes", [[0, 2, 3, 5], [3, 4, 5], [5]])
def test_a_pruned_head_starts_with_the_predictions_of_the_boxes_that_are_left(trained, shapes):
    checkpoint = Checkpoint.load(trained / "best.ckpt")
    backbone = checkpoint.built_backbone(checkpoint.config).eval()
    whole = head_of(checkpoint.config, backbone, 3).eval()
    whole.load_state_dict(checkpoint.head)
    spec = with_only(whole.anchors.spec, frozenset(shapes))
    config = checkpoint.config | {"anchors": {"_target_": "ssd_lightning.model.Anchors"} | vars(spec)}
    pruned = head_of(config, backbone, 3).eval()
    assert load_head(checkpoint, config, pruned, list(checkpoint.categories)) == []

    images = torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    maps = backbone(images, whole.pyramid.taps)
    kept = torch.isin(whole.anchors.spec.shape_of_boxes(), torch.tensor(shapes))
    torch.testing.assert_close(pruned(maps).logits, whole(maps).logits[:, kept])
    torch.testing.assert_close(pruned(maps).boxes, whole(maps).boxes[:, kept], atol=2e-3, rtol=0)


def test_a_grid_can_go_only_if_no_other_level_is_made_from_it(trained):
    checkpoint = Checkpoint.load(trained / "best.ckpt")
    keeps = KeepsPredictions(checkpoint, head_of(checkpoint.config, checkpoint.built_backbone(checkpoint.config), 3))
    # The fused head adds each coarser level to the finer ones.
    assert [keeps(frozenset(shapes)) for shapes in ([0, 2, 5], [3, 4], [0, 2], [0, 4])] == [True, True, False, False]


def test_pruning_keeps_the_boxes_that_touch_the_border():
    spec = Anchors([7], k=1, border="ignore")
    assert DefaultBoxes(with_only(spec, frozenset([0]))).usable.sum() == 25


def test_the_command_writes_a_front_and_anchors_that_train(ssd, trained):
    said = ssd("anchors", f"checkpoint={trained}", "prune=true", "tolerance=0.05", "data.batch_size=4", "out=o").out
    front, found = table("o/front.csv"), metrics("o")
    assert [front[0]["k"], front[0]["anchors"]] == ["[2,2,2]", "196"]
    assert found["pruned/anchors"] < 196
    assert found["pruned/confirmation_score"] >= found["confirmation_score"] - 0.05 > 0
    assert Image.open("o/front.png").width >= 600
    assert f"data.batch_size=4 anchors={Path('o/anchors.yaml').resolve()}" in said

    ssd("train", f"checkpoint={trained}", "anchors=o/anchors.yaml", "trainer.max_steps=1", "logger=csv", "out=tuned")
    assert metrics("tuned")["anchors"] == found["pruned/anchors"]
    assert sum(yaml.safe_load(Path("o/anchors.yaml").read_text())["k"]) == sum(
        int(row["kept"]) for row in table("o/removals.csv") if row["shape"] == "all"
    )


@pytest.mark.parametrize("tiles", [[], pytest.param(["data.tile=96"], marks=pytest.mark.slow)])
def test_without_its_only_grid_a_detector_loses_the_score_that_eval_gives(ssd, tiles):
    longer = "trainer.limit_train_batches=32", "trainer.max_epochs=4"
    ssd("train", *TINY, *tiles, "anchors.grids=[5]", "anchors.k=2", *longer, "out=run")
    ssd("eval", "checkpoint=run", "out=scored")
    ssd("anchors", "checkpoint=run", "prune=true", "monitor=val/map_50", "tolerance=0", "out=o")
    assert -float(table("o/removals.csv")[0]["change"]) == pytest.approx(metrics("scored")["val/map_50"], abs=1e-6)
    assert metrics("scored")["val/map_50"] > 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("prune=true", "needs a trained detector"),
        ("checkpoint=RUN", "add prune=true"),
        ("checkpoint=RUN prune=true split=test", "reads the validation split"),
        ("checkpoint=RUN prune=true tolerance=5", "tolerance should be"),
        ("checkpoint=RUN prune=true trainer.limit_val_batches=1", "at least 20 validation images"),
        ("checkpoint=RUN prune=true nms.score=0.9999", "cannot show what a box is worth"),
        ("-m checkpoint=RUN prune=true", "does not sweep"),
    ],
)
def test_mistakes(ssd, trained, overrides, message):
    assert message in ssd("anchors", *overrides.replace("RUN", str(trained)).split(), "out=o", status=2).err

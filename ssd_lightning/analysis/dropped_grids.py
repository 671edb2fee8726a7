"""Finds out which grids a trained head can lose without any change to the predictions of the others."""

import torch

from ssd_lightning.analysis.prune import Shapes, all_shapes, box_mask, shapes_by_grid, with_only
from ssd_lightning.errors import UserError
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.model import MultiScaleHead
from ssd_lightning.training.fine_tuning import load_head


class KeepsPredictions:
    """Says whether the checkpoint's head, rebuilt with only some shapes, predicts for them what it did before.

    It does unless a grid that loses all its shapes fed another level of the pyramid. A design may connect the levels in
    any way, so the two heads are compared on random feature maps.
    """

    def __init__(self, checkpoint: Checkpoint, head: MultiScaleHead) -> None:
        self._checkpoint = checkpoint
        self._head = head
        self._grids = shapes_by_grid(head.anchors.spec)
        generator = torch.Generator().manual_seed(0)
        self._feature_maps = {
            index: torch.randn(1, shape.channels, *shape.cells, generator=generator)
            for index, shape in enumerate(head.pyramid.map_shapes)
        }
        self._whole_logits = self._logits(all_shapes(head.anchors.spec))
        self._answers: dict[Shapes, bool] = {}

    def __call__(self, shapes: Shapes) -> bool:
        whole_grids = frozenset().union(*(grid for grid in self._grids if grid & shapes))
        if whole_grids not in self._answers:
            is_kept = box_mask(self._head.anchors.spec, whole_grids)
            try:
                same = self._logits(whole_grids).allclose(self._whole_logits[is_kept], atol=1e-4)
            except UserError:  # `border=ignore` leaves these grids no box
                same = False
            self._answers[whole_grids] = same
        return self._answers[whole_grids]

    @torch.no_grad()
    def _logits(self, shapes: Shapes) -> torch.Tensor:
        whole, classes = self._head, list(self._checkpoint.categories)
        anchors = with_only(whole.anchors.spec, shapes)
        head = MultiScaleHead(
            whole.pyramid.map_shapes, len(classes), anchors, whole.design, whole.coder, whole.background
        )
        load_head(self._checkpoint, self._checkpoint.config, head, classes)
        return head.eval()(self._feature_maps).logits[0]

"""Counts the operations that torch dispatches in one training step of a group, from its batch to its clipped gradients.

python experiments/operations.py

Without a GPU it counts on meta tensors, and a stand-in takes the place of CUDA graphs. Views are not counted.
"""

from contextlib import ExitStack
from unittest.mock import MagicMock, patch

import pytorch_lightning as pl
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ssd_lightning.data import Augment, DetectionDataModule, Flip, Zoom
from ssd_lightning.model import Anchors, TimmBackbone
from ssd_lightning.process import quiet_lightning
from ssd_lightning.structures import Batch
from ssd_lightning.training import Recipe, SSDMatcher, SSDModule, graphed_steps
from ssd_lightning.training.cuda_graphs import tensors_in

SIXTEEN = [
    Recipe(Anchors(grids, k), matcher=SSDMatcher(threshold))
    for grids in ([20, 10, 5], [10, 5])
    for k in (4, 1, 2, 6)
    for threshold in (0.5, 0.4)
]


class Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view and operation.namespace == "aten"
        return operation(*args, **kwargs or {})


class StandInGraphs:
    """As a replay does, it copies the inputs, and dispatches none of the function's operations."""

    side_by_side = staticmethod(iter)
    is_recording = False

    def run(self, key, function, inputs, generators=()):
        torch._foreach_copy_(tensors_in(inputs), tensors_in(inputs))
        with _disable_current_modes():
            return function(inputs)


def operations(recipes, device, graphs):
    data = DetectionDataModule(augment=Augment(maps={"zoom": Zoom(), "flip": Flip()}))
    module = SSDModule(TimmBackbone(pretrained=False), data.classes, recipes, cuda_graphs=graphs).to(device)
    module.trainer, module.log = pl.Trainer(devices=1, max_steps=9, logger=False), lambda *_, **__: None
    _, targets, _, views = next(iter(data.train_dataloader()))
    maps = {0: torch.randn(len(targets), module.backbone.map_shapes[0].channels, *module.backbone.map_shapes[0].cells)}
    batch = pl.utilities.move_data_to_device(Batch(None, targets, maps, views), device)
    optimizer = module.configure_optimizers()["optimizer"]
    module.on_train_epoch_start()
    with ExitStack() as stack:
        if graphs and device == "meta":
            stack.enter_context(
                patch.multiple(graphed_steps, CudaGraphs=lambda _: StandInGraphs(), drawing_from=MagicMock())
            )
            module.steps = graphed_steps.GraphedSteps(module.steps.networks, module.steps.shared, module.trainer)
        for _ in range(3):  # the first two set things up
            with Counter() as counter:
                optimizer.zero_grad()
                module.training_step(batch, 0).backward()
                module.configure_gradient_clipping(optimizer, 10.0)
    return counter.count


@quiet_lightning()
def print_operations():
    device = "cuda" if torch.cuda.is_available() else "meta"
    for graphs, name in ((False, "one by one"), (True, "with CUDA graphs")):
        one, sixteen = (operations(SIXTEEN[:count], device, graphs) for count in (1, 16))
        print(f"Operations in a step on {device} tensors, {name}: {one:,} for one variant, {sixteen:,} for sixteen")


if __name__ == "__main__":
    print_operations()

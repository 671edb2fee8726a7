"""Finds out what bfloat16 costs a frozen-backbone detector, by rounding one part of it at a time. Any CPU will do.

python experiments/rounding.py RUN

It also scores 200 random subsets of 500 validation images, to show how far a small split moves by chance.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from common import print_head, print_row
from torch import nn

from ssd_lightning.commands.evaluate import module_to_score, scored_data
from ssd_lightning.config import build
from ssd_lightning.evaluation.bootstrap import bootstrap_scores
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.process import quiet_lightning
from ssd_lightning.training import builders

PARTS = {
    "Nothing": lambda module: [],
    "The class logits and box offsets": lambda module: [module.group[0].head.classify, module.group[0].head.locate],
    "The whole head, with its inputs": lambda module: [module.group],
    "The backbone and the head": lambda module: [module],
}


def round_layers(part):
    """Rounds the weights, inputs and outputs of its convolutions and linear layers to bfloat16, as autocast does."""
    for layer in part.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.data = layer.weight.data.bfloat16().float()
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16().float())
            layer.register_forward_hook(lambda _, __, output: output.bfloat16().float())


def scores(checkpoint, name):
    """Returns the 11-point and the area mAP, on all the validation images and then on each subset."""
    trainer = {"_target_": "pytorch_lightning.Trainer", "accelerator": "cpu", "devices": 1}
    config = checkpoint.for_evaluation() | {"trainer": trainer}
    data = scored_data(config, checkpoint)
    module = module_to_score(config, checkpoint, data)
    module.members[0].use_nms([build(config["nms"], "nms")])
    for part in PARTS[name](module):
        round_layers(part)
        if part is module:
            data.cache_gb = 0
    with quiet_lightning():
        builders.build_trainer(config).validate(module, data, verbose=False)
    [(detections, targets)] = module.members[0].scored
    ranks = np.random.default_rng(0).random((len(targets), 200)).argsort(axis=0)
    weights = np.column_stack([np.ones(len(targets)), ranks < 500])
    return [bootstrap_scores(metric, detections, targets, data.classes, weights) for metric in ("voc07_map", "voc_map")]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    checkpoint = Checkpoint.load(Path(sys.argv[1]) / "best.ckpt")
    exact = np.array(scores(checkpoint, "Nothing"))
    print_head("Rounded", "11-point mAP", "Area mAP", "Largest change on 500 images: 11-point", "Area")
    for name in list(PARTS)[1:]:
        changes = 100 * (np.array(scores(checkpoint, name)) - exact)
        print_row(name, *(f"{row[0]:+.2f}" for row in changes), *(f"{np.abs(row[1:]).max():.2f}" for row in changes))

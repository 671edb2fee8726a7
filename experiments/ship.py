"""Packs a run on VOC as a shipped detector, without its paths and in half the size.

python experiments/ship.py RUN voc|voc_mobile
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch

from ssd_lightning import pretrained
from ssd_lightning.inference.checkpoint import Checkpoint

run, name = sys.argv[1:]
checkpoint = Checkpoint.load(pretrained.locate(run))
# Convolutions that were trained in bfloat16 lose nothing in it. Others lose less in float16.
half = torch.bfloat16 if checkpoint.config["trainer"]["precision"] == "bf16-mixed" else torch.float16


def with_half_convolutions(weights):
    return {key: each.to(half) if each.ndim == 4 and key.endswith("weight") else each for key, each in weights.items()}


config = checkpoint.for_evaluation() | {"trainer": {"precision": "auto"}}
config["data"] = {key: config["data"][key] for key in ("_target_", "size")}
is_from_hub = isinstance(checkpoint.backbone, str)
backbone = checkpoint.backbone if is_from_hub else with_half_convolutions(checkpoint.backbone)
packed = replace(checkpoint, config=config, head=with_half_convolutions(checkpoint.head), backbone=backbone)
packed.save(Path(pretrained.__file__).with_name(f"{name}.ckpt"))

"""Makes the shipped detector from a run of experiment=fast on VOC2007.

python experiments/ship.py RUN
"""

import sys
from dataclasses import replace
from pathlib import Path

from ssd_lightning import pretrained
from ssd_lightning.inference.checkpoint import Checkpoint

checkpoint = Checkpoint.load(pretrained.locate(sys.argv[1]))
config = checkpoint.for_evaluation() | {"trainer": {"precision": "auto"}}
config["data"] = {key: config["data"][key] for key in ("_target_", "size")}
# It was trained and scored with its convolutions in bfloat16, so storing them so loses nothing.
head = {name: tensor.bfloat16() if tensor.ndim == 4 else tensor for name, tensor in checkpoint.head.items()}
replace(checkpoint, config=config, head=head).save(Path(pretrained.__file__).with_name("voc.ckpt"))

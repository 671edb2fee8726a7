"""`ssd export` writes a detector as an ONNX file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ssd_lightning.commands.arguments import call_with_settings, claim_out
from ssd_lightning.config import build
from ssd_lightning.files import replacing, write_json
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.inference.export import to_onnx
from ssd_lightning.inference.network import Network
from ssd_lightning.inference.nms_caps import nms_config
from ssd_lightning.pretrained import SHIPPED, locate
from ssd_lightning.runs.folder import new_out
from ssd_lightning.settings import checked


def run(arguments: Sequence[str]) -> int:
    return call_with_settings(_export, arguments)


@checked
def _export(
    checkpoint: str = SHIPPED,
    out: Path | None = None,
    trust: bool = False,
    nms: str | None = None,
    *,
    nms_options: dict[str, Any],
) -> int:
    out, file = claim_out(out or new_out(), ("detector.onnx",), "onnx_megabytes"), locate(checkpoint)
    loaded = Checkpoint.load(file, trust)
    network = Network(loaded)
    suppression = build(nms_config(loaded, nms) | nms_options, "nms")
    model = to_onnx(network, loaded, suppression)
    with replacing(out / "detector.onnx") as stream:
        stream.write(model)
    write_json(out / "metrics.json", {"onnx_megabytes": round(len(model) / 1e6, 2)})
    print(f"It gives torch's results in ONNX Runtime: {out / 'detector.onnx'} ({len(model) / 1e6:.1f} MB)")
    if loaded.config["data"].get("tile"):
        print("Its graph takes tiles. ssd predict, ssd eval and Detector cut each image and merge the detections.")
    return 0

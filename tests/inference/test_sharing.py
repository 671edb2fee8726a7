"""An exported file can be handed to others, and nothing else leaves the machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ssd_lightning.data.generated import generated_set
from tests.helpers import metrics


def test_an_exported_file_names_no_folder_and_is_still_scored(ssd, trained, tmp_path, monkeypatch):
    root = shutil.copytree(generated_set(), tmp_path / "secret")
    content = torch.load(trained / "best.ckpt")
    folders = {"root": root, "images": root / "JPEGImages", "annotations": root / "Annotations"}
    content["config"]["data"] |= {key: str(path) for key, path in folders.items()} | {"group_by": "secret|.*"}
    torch.save(content, "secret.ckpt")
    ssd("export", "checkpoint=secret.ckpt", "out=deploy")
    for file in Path("deploy").iterdir():
        assert not [text for text in ("secret", str(tmp_path), sys.prefix) if text.encode() in file.read_bytes()]
    assert str(root) in ssd("eval", "checkpoint=deploy/detector.onnx", "out=here").out

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another-machine"))
    assert "data.root=DIR" in ssd("eval", "checkpoint=deploy/detector.onnx", status=2).err
    ssd("eval", "checkpoint=deploy/detector.onnx", f"data.root={root}", "out=there")
    for out in ("here", "there"):
        assert metrics(out)["val/map"] == pytest.approx(metrics(trained)["val/map"], abs=1e-3)


def test_no_library_stores_a_device_id_or_reports(trained, tmp_path):
    code = f"""
import ssd_lightning, huggingface_hub.constants, wandb.env
ssd_lightning.Detector({str(trained / "onnx/detector.onnx")!r})
print(huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY, wandb.env.error_reporting_enabled())
"""
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split() == [
        "True",
        "False",
    ]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from ssd_lightning import Detector
from ssd_lightning.inference import export, graph_cache
from ssd_lightning.inference.checkpoint import Checkpoint

IMAGE = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)


@pytest.fixture
def exports(monkeypatch, tmp_path):
    """Counts the exports, from an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    calls = []
    checked_graph = export.checked_graph
    monkeypatch.setattr(export, "checked_graph", lambda *arguments: calls.append(1) or checked_graph(*arguments))
    return calls


def test_a_second_process_starts_without_the_libraries_that_build_a_network(trained, exports):
    first = Detector(trained, score=0.01)(trained / "examples/0.jpg")
    code = f"""import sys, ssd_lightning.commands.predict as command
print(command.Detector({str(trained)!r}, score=0.01)({str(trained / "examples/0.jpg")!r}).scores.sum().item())
print(*sys.modules)"""
    total, *modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert float(total) == pytest.approx(first.scores.sum().item())
    assert not {"timm", "torchvision", "onnx", "onnxruntime", "pytorch_lightning", "scipy"} & set(modules)


def test_the_cache_follows_the_weights_and_the_nms_and_not_the_path(trained, tmp_path, exports):
    path = shutil.copy(trained / "best.ckpt", tmp_path / "a.ckpt")
    before = Detector(trained, score=0.01)(IMAGE)
    assert Detector(path, score=0.01)(IMAGE).scores.equal(before.scores)
    assert len(Detector(path, score=0.01, top=2)(IMAGE)) == 2 < len(before)
    assert len(exports) == 1

    checkpoint = Checkpoint.load(path)
    for name, weight in checkpoint.head.items():
        if name.startswith("classify") and name.endswith("bias"):
            weight[::2] += 1
    checkpoint.save(path)
    assert not Detector(path, score=0.01)(IMAGE).scores.equal(before.scores)
    assert len(exports) == 2


def test_a_damaged_graph_is_exported_again(trained, exports):
    before = Detector(trained, score=0.01)(IMAGE)
    for file in graph_cache.graph_folder().iterdir():
        file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    assert Detector(trained, score=0.01)(IMAGE).scores.equal(before.scores)
    assert len(exports) == 2


def test_the_graphs_that_were_used_longest_ago_make_room(exports, monkeypatch):
    monkeypatch.setattr(graph_cache, "_MOST_BYTES", 1500)
    made = []
    for name in "abacab":
        graph_cache.cached_graph(name, lambda name=name: made.append(name) or bytes(1000))
        for file in graph_cache.graph_folder().iterdir():  # a file system's clock may be too coarse to order them
            os.utime(file, (0, file.stat().st_mtime - 10))
    assert made == ["a", "b", "c", "b"]


SIGNAL_AFTER_TWO_DETECTORS = """
import gc, signal, sys, numpy
from ssd_lightning import Detector

signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
detectors = [Detector(sys.argv[1], device="cpu") for _ in range(2)]
for detector in detectors:
    detector(numpy.zeros((8, 8, 3), "uint8"))
del detector
while detectors:
    detectors.pop(0)
    gc.collect()
signal.raise_signal(signal.SIGUSR1)
"""


def test_a_process_survives_a_signal_after_its_detectors_are_freed(trained):
    command = [sys.executable, "-c", SIGNAL_AFTER_TWO_DETECTORS, trained / "onnx/detector.onnx"]
    assert subprocess.check_output(command, text=True) == "handled\n"

import subprocess
import sys


def test_training_imports_no_library_that_only_inference_needs():
    code = "import sys, ssd_lightning.commands.train, ssd_lightning.preload; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "ssd_lightning.commands.train" in modules
    assert not {"onnx", "onnxruntime", "av"} & set(modules)


def test_reports_and_the_label_commands_import_no_library_that_only_training_needs():
    commands = ", ".join(f"ssd_lightning.commands.{name}" for name in ("report", "data", "anchors"))
    code = f"import sys, ssd_lightning.api, {commands}; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torchmetrics", "pytorch_lightning", "timm"} & set(modules)

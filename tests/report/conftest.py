import numpy as np
import pytest

from ssd_lightning.cli.main import run
from ssd_lightning.files import write_json
from ssd_lightning.runs.folder import Run
from tests.helpers import TINY, voc_object, write_voc

CLASSES = ("<b>x</b>", "=1+1", "</script>'\"")

TRAINING = {"optimizer": {"_target_": "ssd_lightning.training.AdamW"}}
DETAILS = {
    "shapes": [],
    "examples": [],
    "diagnosis": {
        "threshold": 0.5,
        "f1": 0.5,
        "f1_curve": [0.5] * 51,
        "precision": {"cat": [0.5] * 51},
        "counts": dict.fromkeys(("true", "missed", "duplicate", "class", "localisation", "background"), 1),
    },
}


@pytest.fixture(scope="package")
def swept(tmp_path_factory):
    """Two seeds of four variants, one of which diverges, on classes with awkward names."""
    folder = tmp_path_factory.mktemp("swept")
    names = [name.replace("<", "&lt;") for name in CLASSES]
    images = {str(n): voc_object((1 + n, 1, 50 + n, 60), names[n % 3]) for n in range(24)}
    write_voc(folder / "voc", images, train=list(images)[:16], val=list(images)[16:])
    keys = "anchors.k=1,3", "optimizer.lr=0.01,1e30", "seed=0,1", "trainer.gradient_clip_val=null"
    assert run(["train", "-m", *TINY, f"data.root={folder / 'voc'}", *keys, f"out={folder / 'sweep'}"]) == 1
    return folder / "sweep"


def made_up(folder, variants, split="same", metrics=None, environment=None, code="same", **config):
    """A sweep's folder, from each variant's k, seed, score and latency. The resamples spread by 0.01."""
    rng, names = np.random.default_rng(0), []
    for k, seed, score, latency in variants:
        names.append(f"{k}-{seed}")
        run = Run(folder / names[-1], f"{folder}/{names[-1]}", folder.name, {"anchors.k": k, "seed": seed}, "finished")
        run.write_config({"anchors": {"k": k}, "seed": seed, "data": {"val": "val"}} | TRAINING | config)
        run.write_metrics({"val/map": score, "anchors": k, "parameters": k} | (metrics or {}))
        run.write_environment(environment or {})
        evidence = {"monitor": "val/map", "images": 500, "split": split, "latency": latency}
        write_json(
            run.folder / "evidence.json", evidence | DETAILS | {"resampled": rng.normal(score, 0.01, 500).tolist()}
        )
        run.provenance.code = {"ssd_lightning.model": code}
        run.save()
    write_json(folder / "sweep.json", {"keys": ["anchors.k"], "runs": names})
    return folder

import json
import re
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ssd_lightning.runs.folder import write_csv
from ssd_lightning.runs.redaction import redacted
from tests.helpers import TINY, metrics, table
from tests.runs.scenes import write_scenes
from tests.runs.wandb_files import offline_run


def test_with_no_login_each_variant_gets_a_whole_offline_wandb_run(ssd):
    ssd(
        "train",
        "-m",
        *TINY,
        "logger=wandb",
        "anchors.grids=[4],[4,2,1]",
        "nms.iou=0.45,0.6",
        "logger.images=7",
        "out=my-sweep",
    )
    folders = [Path("my-sweep") / row["run"] for row in table("my-sweep/results.csv")]
    logged = [offline_run(folder) for folder in folders]
    assert len({one.run.run_id for one in logged}) == 4
    assert {(one.run.run_group, one.run.project) for one in logged} == {("my-sweep", "ssd_lightning")}

    last, folder = logged[-1], folders[-1]
    assert last.run.display_name == "grids=[4,2,1] iou=0.6"
    columns = {"anchors.grids": "[4,2,1]", "anchors.grids_count": 3, "anchors.grids_max": 4, "nms.iou": 0.6}
    assert columns.items() <= last.config.items()
    curves = [{name: row[name] for name in row if name[0] != "_"} for row in last.history if "epoch" in row]
    assert curves == [{name: float(value) for name, value in row.items()} for row in table(folder / "history.csv")]
    assert {"train/loss", "val/loss", "val/voc07_map", "val/voc07_ap/ellipse"} <= set(curves[0])
    assert metrics(folder).items() <= last.summary.items()
    assert last.exit_codes == [0]

    assert len(list(last.files.glob("media/images/**/*.jpg"))) == 7
    layers = [json.loads(path.read_text()) for path in last.files.glob("media/metadata/**/*.json")]
    assert len(layers) == 14
    assert {box["domain"] for layer in layers for box in layer["box_data"]} == {"pixel"}

    summary = offline_run(Path("my-sweep"))
    assert (summary.run.display_name, summary.run.run_group) == ("summary", "my-sweep")
    [logged] = summary.files.glob("media/table/**/*.json")
    content = json.loads(logged.read_text())
    verdicts = [row[content["columns"].index("verdict")] for row in content["data"]]
    assert verdicts == [row["verdict"] for row in table("my-sweep/variants.csv")]
    assert "allowance for seed noise" in next(summary.files.glob("media/html/**/*.html")).read_text()
    assert any("nms.iou" in path.name for path in summary.files.glob("media/plotly/**/*.json"))


def test_a_checkpoint_is_an_artifact_on_request_and_holds_no_path(ssd, tmp_path):
    root = write_scenes(tmp_path / "scenes", range(10))
    ssd("train", *TINY, f"data.root={root}", "logger=wandb", "logger.checkpoints=true", "out=o")
    [artifact] = offline_run(Path("o")).artifacts
    [file] = (Path(entry.local_path) for entry in artifact.manifest.contents)
    assert str(tmp_path).encode() not in file.read_bytes()
    assert "add data.root=DIR" in ssd("eval", f"checkpoint={file}", status=2).err
    ssd("eval", f"checkpoint={file}", f"data.root={root}", "out=scored")
    assert metrics("scored").items() <= metrics("o").items()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{home}/sets/bccd", "bccd#"),
        ("{home}/my sets", "my sets#"),
        ("{home}/first/best.ckpt", "first/best.ckpt#"),
        ("#1 (data.root={home}/voc seed=1)", "#1 (data.root=voc# seed=1)"),
        ("[{home}/a,{home}/b]", "[a#,b#]"),
        ("OSError: No such file: '{home}/a b/c.jpg'", "OSError: No such file: 'c.jpg#'"),
        ("<b>AP</b> / ms for val/ap//m/01g317 or /m/01g317", "<b>AP</b> / ms for val/ap//m/01g317 or /m/01g317"),
    ],
)
def test_a_path_becomes_its_name_and_other_text_stays(tmp_path, text, expected):
    (tmp_path / "my sets").mkdir()
    assert re.sub("#[0-9a-f]{4}", "#", redacted(text.format(home=tmp_path))) == expected


def test_different_paths_with_one_name_stay_different(tmp_path):
    assert redacted(f"{tmp_path}/a/train") != redacted(f"{tmp_path}/b/train")


def test_tensorboard_gets_the_curves(ssd):
    ssd("train", *TINY, "logger=tensorboard", "out=o")
    events = EventAccumulator("o/tensorboard").Reload()
    curve = [(int(row["epoch"]), pytest.approx(float(row["val/loss"]))) for row in table("o/history.csv")]
    assert [(event.step, event.value) for event in events.Scalars("val/loss")] == curve
    assert len(curve) == 2


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    write_csv(tmp_path / "t.csv", [{"name": "=1+1", "number": -3.0}])
    assert table(tmp_path / "t.csv") == [{"name": "'=1+1", "number": "-3.0"}]

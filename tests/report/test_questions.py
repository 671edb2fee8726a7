"""Questions that are put to a finished sweep."""

import math
import shlex
import shutil
import subprocess
from pathlib import Path
from statistics import fmean

import pytest

from ssd_lightning import load_sweep
from ssd_lightning.report.paper import write_paper_tables
from ssd_lightning.report.study import Study
from ssd_lightning.report.variant import Variant
from ssd_lightning.runs.folder import Run
from tests.helpers import TINY, metrics, table
from tests.report.conftest import made_up
from tests.runs.wandb_files import offline_run


def test_a_moved_sweep_is_ranked_by_another_metric_without_data_or_weights(ssd, swept):
    shutil.copytree(swept, "sweep", ignore=shutil.ignore_patterns("*.ckpt", "groups"))
    whole = Path("sweep/report.html").read_bytes()
    said = ssd("report", "sweep", "monitor=mar_100", "out=o").out
    rows = table("o/variants.csv")[:2]
    for row in rows:
        runs = [run for run in table("sweep/results.csv") if run["anchors.k"] == row["anchors.k"] and run["val/map"]]
        assert float(row["val/mar_100"]) == pytest.approx(fmean(float(run["val/mar_100"]) for run in runs), abs=1e-9)
    assert float(rows[0]["val/mar_100"]) >= float(rows[1]["val/mar_100"])
    assert float(rows[0]["±"]) > 0
    assert rows[0]["verdict"] == "best"
    assert "re-ranked by val/mar_100 after training" in said
    assert "<title>sweep, re-ranked by val/mar_100</title>" in Path("o/report.html").read_text()
    assert Path("sweep/report.html").read_bytes() == whole
    assert Path("o/scores.pdf").read_bytes().startswith(b"%PDF")
    assert "<svg" in Path("o/scores.svg").read_text()
    assert len(list(Path("sweep").rglob("labels.npz"))) == 1

    assert load_sweep("sweep", monitor="val/voc07_ap/=1+1").best.margin is not None
    assert "no such objects" in load_sweep("sweep", monitor="map_large").conclusion
    assert "has a value for" in ssd("eval", "checkpoint=sweep", "monitor=map_large", status=2).err
    for typed, message in [
        ("monitor=AP75", "choose map, map_50, map_75"),
        ("monitor=ap/=1+2", "did you mean =1+1?"),
        ("monitor=test/map", "would choose by test scores"),
        ("baseline=3", "choose from 1, 2."),
        ("baseline=best", "is not a row's number"),
    ]:
        assert message in ssd("report", "sweep", typed, status=2).err


@pytest.mark.slow
def test_a_sweep_without_detections_says_how_to_get_them(ssd, swept):
    shutil.copytree(swept, "sweep", ignore=shutil.ignore_patterns("detections.npz"))
    before = load_sweep("sweep", monitor="mar_100")
    assert (before.best.margin, before.best.verdict) == (None, "")
    [advice] = [line for line in before.conclusion.splitlines() if line.startswith("To get them")]
    for command in advice.partition(": ")[2].split(" && "):
        said = ssd(*shlex.split(command)[1:]).out
    assert "The best variant is #1 (anchors.k=" in said or "share the highest score" in said


def test_the_finalists_test_scores_join_the_report_and_wandb_and_choose_nothing(ssd):
    ssd("train", "-m", *TINY, "logger=wandb", "logger.images=1", "nms.iou=0.3,0.6", "seed=0,1", "out=o")
    before = table("o/variants.csv")
    for other in ("nms.iou=0.5", "data.root=elsewhere", "trainer.limit_val_batches=1"):
        assert "add out=DIR" in ssd("eval", "checkpoint=o", other, status=2).err
    ssd("report", "o")
    said = ssd("eval", "checkpoint=o", "top=1", "split=test").out
    assert f"nms.iou={before[0]['nms.iou']}" in said

    after, scored = table("o/variants.csv"), table("o/eval-test/results.csv")
    assert all(old.items() <= new.items() for old, new in zip(before, after, strict=True))
    assert [run["seed"] for run in scored] == ["0", "1"]
    assert float(after[0]["test/voc07_map"]) == pytest.approx(fmean(float(run["test/voc07_map"]) for run in scored))
    assert not after[1]["test/voc07_map"]
    assert "on test" in Path("o/table.md").read_text()
    study = load_sweep("o", monitor="map_50")
    assert "On test, #" in study.conclusion
    assert study.table()["test/map_50"].max() == pytest.approx(fmean(float(run["test/map_50"]) for run in scored))

    folder = load_sweep("o").best.run_folders[1]
    logged = offline_run(folder)
    assert logged.summary["test/map"] == float(scored[1]["test/map"])
    assert metrics(folder).items() <= logged.summary.items()
    assert [row["epoch"] for row in logged.history if "epoch" in row] == [1, 2]
    assert list(logged.files.rglob("*.jpg"))


def test_a_fold_without_a_metrics_objects_is_left_out(tmp_path):
    runs = {(0, fold): Run(tmp_path / str(fold), "", "", {}, "finished") for fold in range(3)}
    variant = Variant({}, runs)
    variant.metrics_by_run = {run.folder: {} for run in runs.values()}
    variant.evaluations = [{}, {}, {}]
    variant.add_metric("val/ap/rare", [(0.2, [0.2]), (math.nan, [math.nan]), (0.4, [0.4])])
    assert variant.scores("val/ap/rare") == {0: pytest.approx(0.3)}
    assert [each["resampled"] for each in variant.evaluations] == [[0.2], [], [0.4]]


def test_a_baseline_gives_differences_and_check_marks(tmp_path):
    study = Study([made_up(tmp_path, [(1, 0, 0.3, 1), (2, 0, 0.4, 2), (3, 0, 0.5, 3)])], baseline=2)
    assert study.table()["difference"].tolist() == pytest.approx([0.1, 0, -0.1])
    write_paper_tables(study, tmp_path)
    head, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:5]] for line in (tmp_path / "table.md").read_text().splitlines()[:5]
    )
    assert head == ["k=1", "k=3", "AP", "Δ"]
    assert [row[:2] for row in rows] == [["", ""], ["✓", ""], ["", "✓"]]
    assert [row[3].partition(" ")[0] for row in rows] == ["", "\N{MINUS SIGN}10.0", "+10.0"]
    assert rows[2][2].startswith("**50.0 ± ")


def test_users_text_stays_text_in_the_papers_tables(tmp_path):
    text = r"[a] \input{x} 5% $y_1^2$ & #1 ~<b>|--é"
    made_up(tmp_path, [(1, 0, 0.3, 1), (2, 0, 0.5, 2)])
    study = Study([tmp_path])
    study.variants[1].swept["anchors.k"] = text
    write_paper_tables(study, tmp_path)
    assert r"\[a\] \\input{x} 5% \$y\_1^2\$ \& #1 \~\<b\>\|--é" in (tmp_path / "table.md").read_text()
    assert r"{[}a{]} \textbackslash{}input\{x\} 5\% \$y\_1" in (tmp_path / "table.tex").read_text()
    if shutil.which("pdflatex") and shutil.which("pdftotext"):
        paper = (
            r"\documentclass{article}\usepackage{booktabs,amssymb,graphicx}\begin{document}\input{table}\end{document}"
        )
        (tmp_path / "paper.tex").write_text(paper)
        subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, capture_output=True)
        assert r"[a] \input{x} 5% $y" in subprocess.check_output(
            ["pdftotext", "paper.pdf", "-"], cwd=tmp_path, text=True
        )

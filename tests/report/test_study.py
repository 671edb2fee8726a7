"""A study as a program or a notebook uses it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas
import pytest
from lxml import html

from ssd_lightning import Detector, UserError
from ssd_lightning.report.study import Study
from ssd_lightning.runs.folder import Run
from tests.report.conftest import made_up


def test_the_table_is_variants_csv_with_numbers_as_numbers(swept):
    table = Study([swept]).table()
    pandas.testing.assert_frame_equal(table, pandas.read_csv(swept / "variants.csv"))
    assert sorted(table.query("`optimizer.lr` < 1")["anchors"]) == [20, 60]


def test_a_key_that_some_variants_do_not_read_is_still_a_column_of_numbers(tmp_path):
    made_up(tmp_path, [(1, 0, 0.5, 1), (2, 0, 0.4, 1)])
    run = Run.read(tmp_path / "1-0")
    run.swept["matcher.cells"] = 3
    run.save()
    column = Study([tmp_path]).table()["matcher.cells"]
    assert (column.dtype, column.isna().tolist(), column[0]) == (float, [False, True], 3)


def test_a_variant_loads_the_checkpoint_of_the_seed_that_is_asked_for(swept, monkeypatch):
    monkeypatch.setattr(Detector, "__init__", lambda self, file, **options: vars(self).update(options, file=file))
    best = Study([swept]).best
    assert [Run.read(best.run_folders[seed]).config["seed"] for seed in (0, 1)] == [0, 1]
    assert vars(best.detector()) == {"file": best.run_folders[0] / "best.ckpt"}
    assert vars(best.detector(seed=1, score=0.3)) == {"file": best.run_folders[1] / "best.ckpt", "score": 0.3}


def test_a_variant_without_a_checkpoint_says_why(swept, tmp_path):
    study = Study([swept])
    with pytest.raises(UserError, match=r"no run with seed=2: choose from 0, 1"):
        study.best.detector(seed=2)
    with pytest.raises(UserError, match="status: diverged"):
        study.ranked[-1].detector()
    with pytest.raises(UserError, match=r"best\.ckpt is missing"):
        Study([made_up(tmp_path / "trained", [(1, 0, 0.5, 1)])]).best.detector()
    with pytest.raises(UserError, match="was not trained"):
        Study([made_up(tmp_path / "evaluated", [(1, 0, 0.5, 1)], optimizer=None)]).best.detector()


def test_there_is_no_best_variant_on_test_or_without_a_score(swept, tmp_path):
    on_test = Study([made_up(tmp_path, [(1, 0, 0.4, 1), (2, 0, 0.5, 1)], data={"val": "test"})])
    with pytest.raises(UserError, match="choose on validation data"):
        _ = on_test.best
    diverged = Study([Study([swept]).ranked[-1].run_folders[0]])
    with pytest.raises(UserError, match="has a score"):
        _ = diverged.best
    assert "No variant finished" in repr(diverged)


def test_a_study_prints_its_table_and_conclusion_and_keeps_text_as_text(tmp_path):
    text = "<img src=x>[bold]"
    sweeps = [made_up(tmp_path / f"<i>{k}", [(k, 0, k / 4, 1)], note=note) for k, note in ((1, "plain"), (2, text))]
    study = Study(sweeps)
    assert repr(study.best) == f"<Variant #1 (anchors.k=2 note={text}): score 0.500, best>"
    assert f"1 2 {text} 0.5000" in " ".join(repr(study).split())
    assert repr(study).endswith(study.conclusion)

    page = html.fromstring(study._repr_html_())
    assert not page.xpath("//img | //i | //script")
    assert [cell.text for cell in page.xpath("//tbody/tr[1]/td")][:4] == ["1", "2", text, "0.5000"]
    assert [paragraph.text for paragraph in page.xpath("//p")] == study.conclusion.splitlines()


def test_a_sweep_of_version_0_1_gives_its_table_and_its_detector(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "released" / "0.1.0.zip", tmp_path)
    study = Study([tmp_path / "sweep"])
    assert study.table()["val/map"].tolist() == pytest.approx([0.21598, 0.13639], abs=1e-5)
    assert study.conclusion.startswith("The best variant is #1 (anchors.k=1), with val/map 0.216")
    assert study.best.run_folders[0].name == "seed-0_k-1_0b2428d875f3"
    assert len(study.best.detector(score=0.001, top=3)(tmp_path / "shapes/images/00.jpg")) == 3


def test_a_study_imports_no_heavy_library_until_it_needs_one():
    program = "import sys, ssd_lightning.report.study, ssd_lightning.report.terminal; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"matplotlib", "pandas", "pytorch_lightning", "timm", "torch"} & set(loaded)


def test_the_example_in_the_manual_runs(swept, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "reports.md").read_text(encoding="utf-8")
    [example] = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    (tmp_path / "first").symlink_to(swept)
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec(example, scope)
    assert set(scope["scores"].dropna().index) == {1, 3}
    assert scope["detector"].nms.score == 0.3

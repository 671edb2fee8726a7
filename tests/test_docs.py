"""The manual's `bash` and `python` examples run. Its `sh` examples need an installation, real data or a cluster."""

import re
import shlex
from pathlib import Path

import pytest

from tests.helpers import TINY, table, write_image

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def run_commands(ssd, page):
    lines = [line for block in blocks(page, "bash") for line in block.splitlines()]
    assert lines
    for line in lines:
        _, command, *arguments = shlex.split(line)
        short = [text for text in TINY if not (text.startswith("anchors") and "anchors=" in line)]
        ssd(command, *(short if command in ("train", "lr", "promote") else ()), *arguments)


@pytest.mark.parametrize(
    "page", ["anchors.md", "cache.md", "data.md", "recipes.md", "reports.md", "results.md", "sweeps.md"]
)
def test_commands_run(ssd, page):
    run_commands(ssd, page)


def test_the_examples_of_prediction_run(ssd):
    write_image(Path("photos/a.jpg"))
    run_commands(ssd, "predict.md")
    exec(blocks("predict.md", "python")[0], {})
    assert Path("triangles.png").exists()


def test_the_python_example_trains(ssd):
    scope = {}
    exec(blocks("python.md", "python")[0], scope)
    assert all(member.figures[0]["voc07_map"] > 0 for member in scope["module"].members)


def test_a_matcher_plugs_in_with_one_file_and_one_yaml(ssd, monkeypatch, tmp_path):
    Path("mine.py").write_text(blocks("python.md", "python")[1])
    Path("my-conf/matcher").mkdir(parents=True)
    Path("my-conf/matcher/threshold_only.yaml").write_text(blocks("python.md", "yaml")[0])
    monkeypatch.syspath_prepend(tmp_path)
    run_commands(ssd, "python.md")
    [results] = Path("outputs").glob("*/results.csv")
    assert [row["matcher"] for row in table(results)] == ["ssd", "ssd", "threshold_only", "threshold_only"]

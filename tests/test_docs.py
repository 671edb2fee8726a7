"""The manual's `bash` and `python` examples run. Its `sh` examples need an installation, real data or a cluster."""

import re
import shlex
from collections import Counter
from pathlib import Path

import pytest

from ssd_lightning.config import leaves
from tests.helpers import TINY, composed, table, write_image

ROOT = Path(__file__).parents[1]
DOCS, _WITH_FILES = ROOT / "docs", ("predict.md", "extending.md")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def run_commands(ssd, page):
    lines = [line for block in blocks(page, "bash") for line in block.splitlines()]
    assert lines
    for line in lines:
        _, command, *arguments = shlex.split(line)
        chosen = {text.partition("=")[0] for text in arguments}  # another choice of a group has other keys
        short = [text for text in TINY if text.partition(".")[0] not in chosen]
        if any(text.startswith("logger.") for text in arguments):
            short.remove("logger=csv")
        ssd(command, *(short if command in ("train", "lr", "promote") else ()), *arguments)


@pytest.mark.parametrize(
    "page", [path.name for path in sorted(DOCS.glob("*.md")) if blocks(path, "bash") and path.name not in _WITH_FILES]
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
    exec(blocks("extending.md", "python")[0], scope)
    assert all(member.figures[0]["voc07_map"] > 0 for member in scope["module"].members)


def test_a_matcher_a_loss_and_a_backbone_each_plug_in_with_one_file_and_one_yaml(ssd, monkeypatch, tmp_path):
    for name, text in re.findall(r"In `(\S+)`:\n\n```\w+\n(.*?)```", (DOCS / "extending.md").read_text(), re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    run_commands(ssd, "extending.md")
    rows = [row for results in Path("outputs").glob("*/results.csv") for row in table(results)]
    assert Counter(row.get("matcher") or row["loss"] for row in rows) == {
        **{"ssd": 2, "atss": 1, "threshold_only": 2},
        **{"multibox": 1, "all_negatives": 2},
    }
    [single] = Path("outputs").glob("*/config.yaml")
    assert "my_backbone.Plain" in single.read_text()


def test_the_reference_has_every_key_and_no_other():
    keys = (DOCS / "reference.md").read_text().split("## Files")[0]
    listed = {key for cell in re.findall(r"^\| (`.*?) \|", keys, re.MULTILINE) for key in re.findall(r"`(.*?)`", cell)}
    real = {".".join(key.split(".")[:2]) for key, _ in leaves(composed()) if not key.endswith("_target_")}
    real = {re.sub(r"^(trainer|logger)\..*", r"\1.*", key) for key in real}
    assert listed == real | {"out", "dry_run", "reuse", "augment.geometry", "augment.transforms"}


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *DOCS.glob("*.md"), *(ROOT / "experiments").rglob("*.md")]:
        for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page}: {path}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if heading else [""]
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], page

"""`scores.png`"""

from collections import defaultdict
from pathlib import Path

from ssd_lightning.pictures.results import Score, plot_scores
from ssd_lightning.report.study import Study


def write_scores(study: Study, path: Path) -> None:
    """The key with the most values runs across, and each choice of the others is a line."""
    if not study.scored:
        return
    varied = [key for key in study.keys if len(study.levels(key)) > 1]
    across, lines = max(reversed(varied), key=lambda key: len(study.levels(key)), default=""), defaultdict(list)
    for variant in (variant for variant in study.variants if variant.score is not None):
        name = " ".join(f"{key}={variant.cells[key]}" for key in varied if key != across and variant.cells[key] != "")
        seeds = list(variant.scores(study.monitor).values())
        lines[name].append(
            Score(str(variant.cells.get(across, "")), variant.metrics[study.monitor], variant.bar, seeds)
        )
    plot_scores(lines, [*map(str, study.levels(across))] if across else [""], across, study.monitor, path)

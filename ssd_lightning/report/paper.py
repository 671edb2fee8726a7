"""A study's table as a paper prints it: in percent, with readable headings, and with check marks beside a baseline."""

import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ssd_lightning.config import short_keys
from ssd_lightning.files import write_text
from ssd_lightning.report.metric_names import key_label, metric_label
from ssd_lightning.report.study import Study
from ssd_lightning.report.variant import BEST, TIED, Variant

_MOST_ROWS = 36  # which fit on a page
_MOST_CHECK_MARKS = 10  # with more values, each key gets one column
_HEADING_WIDTH = 10  # characters
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*-`'"}  # LaTeX reads these after a row's end, or joins them into ligatures
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': r"\texttt{\char34}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"±": r"$\pm$", "✓": r"\checkmark", "†": r"$^\dagger$", "Δ": r"$\Delta$", "\N{MINUS SIGN}": "$-$"}
)


@dataclass
class Column:
    """A heading and a cell for each variant. `align` is "l", "c" or "r"."""

    heading: str
    cells: list[str]
    align: str = "r"
    bold: int | None = None  # the row to set in bold


@dataclass
class PaperTable:
    columns: list[Column]
    caption: str

    def rows(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        """Returns the headings and then each row, as escaped text. `bold` is the format of a bold cell."""
        columns = [
            [
                (bold if row == column.bold else "%s") % escape(" ".join(text.split()))
                for row, text in enumerate([column.heading, *column.cells], start=-1)
            ]
            for column in self.columns
        ]
        return [list(row) for row in zip(*columns, strict=True)]

    def markdown(self) -> str:
        head, *rows = self.rows(_markdown_text, "**%s**")
        rule = [{"l": ":--", "c": ":-:", "r": "--:"}[column.align] for column in self.columns]
        lines = [f"| {' | '.join(row)} |" for row in (head, rule, *rows)]
        return "\n".join([*lines, "", _markdown_text(self.caption), ""])

    def latex(self) -> str:
        _, *cells = self.rows(_latex_text, r"\textbf{%s}")
        head, *rows = (f"    {' & '.join(row)} \\\\" for row in ([*map(_latex_heading, self.columns)], *cells))
        lines = [
            r"% It needs \usepackage{booktabs,amssymb,graphicx}.",
            r"\begin{table}",
            r"  \centering",
            rf"  \caption{{{_latex_text(self.caption)}}}",
            r"  \small\setlength{\tabcolsep}{4pt}\smallskip",
            r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"  \begin{{tabular}}{{{''.join(column.align for column in self.columns)}}}",
            *(r"    \toprule", head, r"    \midrule", *rows, r"    \bottomrule"),
            *(r"  \end{tabular}}", r"\end{table}"),
        ]
        return "\n".join([*lines, ""])


def write_paper_tables(study: Study, out: Path) -> None:
    """Writes `table.md` and `table.tex`."""
    if study.scored:
        table = paper_table(study)
        write_text(out / "table.md", table.markdown())
        write_text(out / "table.tex", table.latex())


def paper_table(study: Study) -> PaperTable:
    """Returns the table of the best variants. It starts with the baseline if there is one, and keeps launch order."""
    baseline = study.baseline
    shown = [baseline] if baseline else []
    shown += [variant for variant in study.scored if variant is not baseline][: _MOST_ROWS - len(shown)]
    shown.sort(key=lambda variant: (variant is not baseline, study.variants.index(variant)))
    columns = [*_settings(study, shown), *_scores(study, shown), *_costs(study, shown)]
    return PaperTable([column for column in columns if any(column.cells)], " ".join(_caption(study, shown)))


def _settings(study: Study, variants: list[Variant]) -> list[Column]:
    if baseline := study.baseline:
        changed = dict.fromkeys(change for variant in variants for change in variant.changes_from(baseline).items())
        changes = sorted(changed, key=lambda change: study.keys.index(change[0]))
        if len(changes) <= _MOST_CHECK_MARKS:
            names = short_keys(study.keys)
            return [
                Column(f"{names[key]}={value}", ["✓" if each.swept[key] == value else "" for each in variants], "c")
                for key, value in changes
            ]
    return [Column(key_label(key), [str(variant.swept[key]) for variant in variants], "l") for key in study.keys]


def _scores(study: Study, variants: list[Variant]) -> Iterator[Column]:
    scores = [("† " if variant.verdict == TIED else "") + _score(variant) for variant in variants]
    best = next((row for row, variant in enumerate(variants) if variant.verdict == BEST), None)
    yield Column(metric_label(study.monitor), scores, bold=best if len(variants) > 1 else None)
    differences = []
    for change in map(study.differences.get, variants):
        text = f"{100 * change.size:+z.1f} ± {100 * change.margin:.1f}" if change else ""
        differences.append(text.replace("-", "\N{MINUS SIGN}"))
    yield Column("Δ", differences)
    for name in (f"{study.split}/{metric}" for metric in ("map", "map_50", "map_75")):
        if name != study.monitor:
            yield Column(metric_label(name), [_number(variant.metrics.get(name), 100, 1) for variant in variants])
    if len(set(seeds := [str(len(variant.finished_seeds)) for variant in variants])) > 1:
        yield Column("Seeds", seeds)
    for split, scored in study.final_scores.items():
        cells = [_score(scored[variant]) if variant in scored else "" for variant in variants]
        yield Column(f"{metric_label(study.monitor)} on {split}", cells)


def _costs(study: Study, variants: list[Variant]) -> list[Column]:
    """Returns the costs in which the variants differ, or all of them for a single variant."""
    columns = [
        Column("Default boxes", [_number(study.default_box_count(variant), 1, 0) for variant in variants]),
        Column("Parameters (M)", [_number(variant.metrics.get("parameters"), 1e-6, 2) for variant in variants]),
        Column("Latency (ms)", [_number(variant.latency, 1, 1) for variant in variants]),
    ]
    return [column for column in columns if len(set(column.cells)) > 1 or len(variants) == 1]


def _caption(study: Study, variants: list[Variant]) -> Iterator[str]:
    yield f"{metric_label(study.monitor)} in percent."
    if all(variant.margin is not None for variant in variants):
        images = " or ".join(f"{count:,}" for count in sorted({variant.scored_images for variant in variants}))
        seeds = " or ".join(map(str, sorted({len(variant.finished_seeds) for variant in variants})))
        split = "test" if study.on_test else {"val": "validation"}.get(study.split, study.split)
        runs = "of one seed" if seeds == "1" else f"means of {seeds} seeds"
        if folds := variants[0].config.get("data.folds"):
            runs += f" and {folds} folds"
        yield f"Scores are {runs} on {images} {split} images, and ± is half of a 95% interval."
    if any(variant.verdict == TIED for variant in variants):
        yield "Those marked † are within the noise of the best."
    if study.baseline:
        yield f"The first row is the baseline ({study.baseline.name})."
    if study.differences:
        yield "Δ is the difference from it."
    if any(variant.race_note for variant in variants):
        yield "A race gave further seeds only to the variants that could still be the best."
    if any(variant.joint for variant in variants):
        yield "The variants were trained jointly on one backbone."
    if len(variants) < len(study.scored):
        yield f"These are {len(variants)} of {len(study.scored)} variants."
    if study.afterthought:
        yield f"The results were {study.afterthought} after training."


def _score(variant: Variant) -> str:
    margin = "" if variant.error_bar is None else f" ± {100 * variant.error_bar:.1f}"
    return _number(variant.score, 100, 1) + margin


def _number(value: float | None, factor: float, decimals: int) -> str:
    return "" if value is None else f"{factor * value:,.{decimals}f}"


def _latex_heading(column: Column) -> str:
    """Returns a heading in several short lines, so that the table need not be shrunk to fit the page."""
    lines = textwrap.wrap(column.heading.replace("=", "= "), _HEADING_WIDTH, break_long_words=False)
    stacked = r"\\".join(_latex_text(line.replace("= ", "=")) for line in lines)
    return rf"\shortstack[{column.align}]{{{stacked}}}"


def _latex_text(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX)


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))

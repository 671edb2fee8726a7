"""States a study's conclusion in plain sentences."""

from __future__ import annotations

import math
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ssd_lightning.errors import listing
from ssd_lightning.evaluation.noise import Comparison
from ssd_lightning.report.effects import effect_sentences
from ssd_lightning.report.latency import NEAR_THE_BEST
from ssd_lightning.report.metric_names import ANCHOR_SCORES, cap_notes
from ssd_lightning.report.table import ROUNDS_TO_ZERO, ranking_before_promotion
from ssd_lightning.report.variant import Variant
from ssd_lightning.runs.folder import UNTRAINED_BY_A_RACE
from ssd_lightning.runs.sweep_folder import evaluation_folder

if TYPE_CHECKING:
    from ssd_lightning.report.study import Study

AS_GOOD = 0.01  # a variant that is surely no further behind the best is as good for most purposes
_MOST_LISTED = 12


def conclusion_sentences(study: Study) -> list[str]:
    """Returns the statements of the conclusion, each of one or two sentences. The main result comes first."""
    parts = _result, _afterthought, _final_scores, effect_sentences, _race, _promotion, _seed_noise, _caveats
    return [sentence for part in parts for sentence in part(study)]


def _result(study: Study) -> Iterator[str]:
    if not any(variant.finished for variant in study.variants):
        yield "No variant finished with a score."
    elif not study.scored:
        yield f"No finished run has a value for {study.monitor}."
        if any(variant.split_folders for variant in study.variants):
            yield "The scored images have no such objects."
    elif study.on_test:
        yield "These are test scores, so the variants are not ranked. Choose among variants on validation data."
    elif len(study.scored) == 1:
        yield f"{study.best.name} has {_best_score(study)}."
    elif study.all_zero:
        yield f"Every variant has {study.monitor} 0.000, so none is the best."
        if study.trained:
            yield "Check the labels with ssd data and the default boxes with ssd anchors, or train for longer."
    elif study.noise:
        yield _highest_score(study)
        yield from _ties(study)
        yield from _cheapest(study)
    else:
        yield _highest_score(study)
        if not _lack_detections(study):
            yield _why_no_verdict(study)


def _afterthought(study: Study) -> Iterator[str]:
    if study.afterthought:
        yield (
            f"This report was {study.afterthought} after training. Its verdicts hold only if that choice did not "
            "depend on the scores."
        )
    if study.is_reranked and any(variant.trained for variant in study.variants):
        yield f"Each run keeps the epoch that {study.variants[0].config['monitor']} chose."
    if lacking := _lack_detections(study):
        yield f"{_subject(lacking)} without stored detections, which this metric's intervals and verdicts need."
        if study.trained and (study.folders[0] / "sweep.json").exists():
            sweep, scored = (
                shlex.quote(str(path)) for path in (study.folders[0], evaluation_folder(study.folders[0], "val"))
            )
            yield (
                f"To get them, run: ssd eval checkpoint={sweep} top={len(study.variants)} split=val && "
                f"ssd report {scored} monitor={shlex.quote(study.monitor)}"
            )


def _lack_detections(study: Study) -> list[Variant]:
    """Returns the variants that could not be scored again by the study's metric."""
    return [
        variant for variant in study.ranked if study.is_reranked and variant.evaluations and not variant.split_folders
    ]


def _final_scores(study: Study) -> Iterator[str]:
    for split, scored in study.final_scores.items():
        scores = [_final_score(variant, scored[variant]) for variant in study.ranked if variant in scored]
        yield f"On {split}, {listing(scores, _MOST_LISTED)}. Those scores do not change the ranking."


def _final_score(variant: Variant, final: Variant) -> str:
    text = f"#{variant.number} scores {final.score:.3f}" + ("" if final.margin is None else f" ± {final.margin:.3f}")
    seeds = len(final.finished_seeds)
    return text if seeds == len(variant.finished_seeds) else f"{text} with {seeds} of its seeds"


def _best_score(study: Study) -> str:
    score = f"{study.monitor} {study.best.score:.3f}"
    return score if study.best.margin is None else f"{score} ± {study.best.margin:.3f}"


def _highest_score(study: Study) -> str:
    best = study.best
    leaders = [variant for variant in study.scored if variant.score == best.score]
    if len(leaders) > 1:
        return f"{_names(leaders)} share the highest score, {_best_score(study)}."
    if study.noise:
        return f"The best variant is {_name(best)}, with {_best_score(study)}."
    return f"{_name(best)} has the highest score, {_best_score(study)}."


def _why_no_verdict(study: Study) -> str:
    if study.monitor.endswith(ANCHOR_SCORES):
        return "These metrics come from the labels alone. Train the variants to see whether accuracy follows them."
    if len({variant.joint for variant in study.scored}) > 1:
        return "Some variants were trained jointly and some alone. Those scores do not compare, so there is no verdict."
    if all(variant.evaluations for variant in study.scored):
        return "The variants were not all scored on the same images by the same metric, so there is no verdict."
    return "Some runs have lost their evidence.json, so the noise is unknown and there is no verdict."


def _ties(study: Study) -> Iterator[str]:
    """Yields which variants are worse, which are as good as the best, and what the others would take to decide."""
    best, *tied = study.contenders
    worse = len(study.scored) - len(study.contenders)
    if not tied:
        yield "Every other variant with a score is worse by more than the noise."
        return
    comparisons = {variant: variant.comparison for variant in tied if variant.comparison}
    undecided = [variant for variant in tied if comparisons[variant].largest_gap > AS_GOOD]
    if as_good := [variant for variant in tied if variant not in undecided]:
        yield f"{_subject(as_good)} at most {AS_GOOD:g} behind #{best.number}, with 95% confidence."
    if undecided:
        yield f"{_subject(undecided)} within the noise of #{best.number}: there is not enough evidence either way."
        yield from _to_settle(undecided[0], comparisons[undecided[0]])
    if worse:
        others = "The other variant is" if worse == 1 else f"The other {worse} variants are"
        yield f"{others} worse by more than the noise."


def _to_settle(variant: Variant, comparison: Comparison) -> Iterator[str]:
    if not math.isfinite(comparison.least_difference):
        return
    image_factor, seed_factor = comparison.growth_to_settle(AS_GOOD)
    needs = []
    if image_factor > 1:
        needs.append(f"{float(f'{image_factor * variant.scored_images:.2g}'):,.0f} validation images")
    if variant.depends_on_seed:
        seeds = len(variant.finished_seeds)
        needs.append(f"{max(seeds + 1, math.ceil(seed_factor * seeds)):,} seeds")
    remedy = f" If its gap stays as it is, about {' and '.join(needs)} would settle it." if needs else ""
    yield f"#{variant.number} may be up to {comparison.largest_gap:.3f} behind.{remedy}"


def _race(study: Study) -> Iterator[str]:
    runs = [run for variant in study.variants for run in variant.runs]
    if untrained := sum(run.status in UNTRAINED_BY_A_RACE for run in runs):
        eliminated = sum(variant.eliminated for variant in study.variants)
        yield (
            f"A race left {untrained} of the {len(runs)} runs untrained, and eliminated {eliminated} of the "
            f"{len(study.variants)} variants. The column race of variants.csv says when and why."
        )
    if study.screened_out:
        yield "Only the contenders were trained alone, so see screening/report.html for the effect of each key."


def _cheapest(study: Study) -> Iterator[str]:
    best, *tied = study.contenders
    cheapest = study.cheapest
    if not tied or not cheapest:
        return
    condition = f"is tied with #{best.number} and within {NEAR_THE_BEST:.0%} of its score"
    if cheapest is best:
        yield f"No cheaper variant scores within {NEAR_THE_BEST:.0%} of the best. #{best.number} {_costs(best)}."
    else:
        gap = (best.score or 0) - (cheapest.score or 0)
        yield f"The cheapest variant that {condition} is {_name(cheapest)}, which scores {gap:.3f} less."
        yield f"#{cheapest.number} {_costs(cheapest)}. #{best.number} {_costs(best)}."


def _costs(variant: Variant) -> str:
    size = f"{variant.metrics['anchors']:,} default boxes and {variant.metrics['parameters']:,} parameters"
    return f"takes {variant.latency:.1f} ms per image, with {size}"


def _promotion(study: Study) -> Iterator[str]:
    """Yields what fine-tuning changed, for variants that started from a checkpoint."""
    promoted = [variant for variant in study.scored if variant.score_before is not None]
    if len(promoted) > 1 and not study.on_test:
        before = ranking_before_promotion(promoted)
        if before == promoted:
            yield "Fine-tuning did not change the order of the variants."
        else:
            order = ", ".join(f"#{variant.number}" for variant in before)
            yield f"Before fine-tuning, the order of the variants was {order}."

    unimproved = []
    for variant in study.scored:
        count = sum(run.metrics.get("epoch") == 0 for run in variant.finished)
        if count == len(variant.finished):
            unimproved.append(f"#{variant.number}")
        elif count:
            unimproved.append(f"{count} of the seeds of #{variant.number}")
    if unimproved:
        yield f"Fine-tuning did not improve {listing(unimproved, _MOST_LISTED)}, so the starting weights were kept."

    declined = [variant for variant in promoted if (variant.score_before or 0) - (variant.score or 0) >= ROUNDS_TO_ZERO]
    if declined:
        yield f"{_names(declined)} scored higher before fine-tuning."


def _seed_noise(study: Study) -> Iterator[str]:
    if not study.noise:
        return
    if study.noise.seed_deviation is not None:
        yield f"From seed to seed, a run's score has a standard deviation of {study.noise.seed_deviation:.3f}."
    elif not study.trained:
        yield "The intervals and verdicts hold for these exact weights. Training again could give other scores."
    elif not study.all_zero:
        allowance = "With one seed, the intervals and verdicts include a cautious allowance for seed noise."
        if "from" in study.keys or any(variant.race_note for variant in study.variants):  # the seeds were not typed
            yield allowance
        else:
            yield f"{allowance} Sweep seed=0,1,2 to measure that noise, which can separate closer variants."


def _caveats(study: Study) -> Iterator[str]:
    all_frozen = all(variant.config.get("backbone.frozen") for variant in study.scored)
    if study.noise and all_frozen and any(key.startswith(("anchors", "experiment")) for key in study.keys):
        yield "The backbone was frozen. Training it can change the order of variants that differ only in k or box size."
    if _size_moves_stages(study):
        yield "data.size also changes which stages of the backbone feed the grids. The report's default boxes show how."
    if any(variant.joint for variant in study.scored):
        yield (
            "Variants were trained jointly on one backbone, which approximates training alone and can shrink their "
            "differences. Train the leaders with joint=false, or use hydra/sweeper=race."
        )
    yield from cap_notes(*(run.metrics for variant in study.scored for run in variant.finished))

    for key in study.version_keys:
        latest = max(variant.config[key] for variant in study.variants)
        yield (
            f"These runs come from {latest} versions of the {key.removesuffix('_version')}, which are never averaged "
            f"together. To compare only the runs of the latest version, add {key}={latest} to ssd report."
        )

    reused = defaultdict(list)
    for variant in study.ranked:
        for change in dict.fromkeys(run.reused.changes for run in variant.runs if run.reused):
            reused[change].append(variant)
    for change, variants in reused.items():
        yield f"Runs of {_names(variants)} are reused from before {change}."

    if unfinished := [variant for variant in study.ranked if _has_unfinished_runs(variant)]:
        yield f"Not every run of {_names(unfinished)} finished."


def _size_moves_stages(study: Study) -> bool:
    """Returns whether variants with the same backbone and anchors read other stages at another input size."""
    stages = defaultdict(set)
    for variant in study.scored:
        if variant.evaluations and "grid_stages" in variant.evaluations[0]:
            network = str([item for item in variant.config.items() if item[0].startswith(("anchors.", "backbone."))])
            stages[network].add(tuple(variant.evaluations[0]["grid_stages"]))
    return "data.size" in study.keys and any(len(found) > 1 for found in stages.values())


def _has_unfinished_runs(variant: Variant) -> bool:
    return any(run.status not in ("finished", *UNTRAINED_BY_A_RACE) for run in variant.runs)


def _subject(variants: Sequence[Variant]) -> str:
    return f"{_names(variants)} {'is' if len(variants) == 1 else 'are'}"


def _name(variant: Variant) -> str:
    return f"#{variant.number} ({variant.name})"


def _names(variants: Sequence[Variant]) -> str:
    """Returns the names of one or two variants, or just the numbers of more."""
    if len(variants) <= 2:
        return " and ".join(_name(variant) for variant in variants)
    numbers = [f"#{variant.number}" for variant in variants]
    if len(numbers) > _MOST_LISTED:
        return listing(numbers, _MOST_LISTED)
    return f"{', '.join(numbers[:-1])} and {numbers[-1]}"

"""A study's conclusion in plain words."""

from collections.abc import Iterator, Sequence

from ssd_lightning.errors import listing
from ssd_lightning.report.metric_names import cap_notes
from ssd_lightning.report.study import NEAR_THE_BEST, ZERO, Study
from ssd_lightning.report.variant import Variant
from ssd_lightning.runs.differences import VERSION_KEYS


def conclusion(study: Study) -> list[str]:
    return [*_verdict(study), *_promotion(study), *_caveats(study)]


def _verdict(study: Study) -> Iterator[str]:
    if not study.scored:
        finished = any(variant.finished for variant in study.variants)
        yield f"No finished run has a value for {study.monitor}." if finished else "No variant finished with a score."
        return
    if study.on_test:
        yield "These are test scores, so the rows are not ranked: choose among variants on validation data."
        return
    best, *others = study.scored
    score = f"{study.monitor} {best.score:.3f}" + (f" ± {best.margin:.3f}" if best.margin is not None else "")
    leaders = [variant for variant in study.scored if variant.score == best.score]
    if not others:
        yield f"{best.name} has {score}."
        return
    if study.all_zero:
        yield f"Every variant has {study.monitor} 0.000, so none is the best."
        if study.trained:
            yield "Check the labels with ssd data and the default boxes with ssd anchors, or train for longer."
        return
    if len(leaders) > 1:
        yield f"{_listed(leaders)} share the highest score, {score}."
    elif study.noise:
        yield f"The best is {_named(best)}, with {score}."
    else:
        yield f"The highest score is that of {_named(best)}, with {score}."
    if study.noise:
        yield from _ties(study)
        yield from _cheapest(study)
    elif study.monitor.endswith("mean_best_iou"):
        yield "These figures come from the labels alone: train to see if accuracy follows."
    elif all(variant.evidence for variant in study.scored):
        yield "The variants were not all scored on the same images by the same metric, so there is no verdict."
    else:
        yield "Some runs have lost their evidence.json, so there is no verdict."


def _ties(study: Study) -> Iterator[str]:
    best, *tied = study.contenders
    worse = len(study.scored) - len(study.contenders)
    if not tied:
        yield "Every other variant with a score is worse by more than the noise."
    elif not worse:
        yield "The differences are within the noise. Add seeds or validation images to separate them."
    else:
        rest = "The other one is" if worse == 1 else f"The other {worse} are"
        yield f"{_listed(tied)} cannot be told from #{best.number}. {rest} worse by more than the noise."


def _cheapest(study: Study) -> Iterator[str]:
    def costs(variant: Variant) -> str:
        boxes, parameters = variant.metrics["anchors"], variant.metrics["parameters"]
        return f"{variant.latency:.1f} ms an image, {boxes:,} default boxes and {parameters:,} parameters"

    best, *tied = study.contenders
    if not tied or not (cheapest := study.cheapest):
        return
    near = f"tied with #{best.number} and within {NEAR_THE_BEST:.0%} of its score"
    if cheapest is best:
        yield f"No cheaper variant is {near}. It has {costs(best)}."
    else:
        gap = best.metrics[study.monitor] - cheapest.metrics[study.monitor]
        yield (
            f"The cheapest that is {near} is {_named(cheapest)}, {gap:.3f} behind: {costs(cheapest)}. "
            f"#{best.number} has {costs(best)}."
        )


def _promotion(study: Study) -> Iterator[str]:
    promoted = [variant for variant in study.scored if variant.before is not None]
    if len(promoted) > 1 and not study.on_test:
        before = sorted(promoted, key=lambda variant: -(variant.before or 0))
        order = ", ".join(f"#{variant.number}" for variant in before)
        yield "Fine-tuning kept their order." if before == promoted else f"Before fine-tuning, their order was {order}."
    kept = {variant: sum(run.metrics.get("epoch") == 0 for run in variant.finished) for variant in study.scored}
    if unimproved := [
        f"#{variant.number}" if count == len(variant.finished) else f"{count} of the seeds of #{variant.number}"
        for variant, count in kept.items()
        if count
    ]:
        yield f"Fine-tuning brought no gain, so the starting weights were kept, for {listing(unimproved, 12)}."
    if lost := [variant for variant in promoted if (variant.before or 0) - (variant.score or 0) >= ZERO]:
        yield f"{_listed(lost)} scored higher before fine-tuning."


def _caveats(study: Study) -> Iterator[str]:
    if study.noise and (deviation := study.noise.seed_deviation) is not None:
        yield f"From seed to seed, a run's score has a standard deviation of {deviation:.3f}."
    elif study.noise and not study.trained:
        yield "The intervals and verdicts are of these very detectors: training them again could score otherwise."
    elif study.noise and not study.all_zero:
        remedy = "" if "from" in study.keys else " Sweep seed=0,1,2 to measure it, which can separate closer variants."
        yield f"With one seed, the intervals and verdicts include a cautious allowance for seed noise.{remedy}"
    if study.noise and len(study.scored) > 1 and all(each.facts.get("backbone.frozen") for each in study.scored):
        yield "The backbone was frozen. Training it can reorder variants that differ only in k or in their boxes' size."
    yield from cap_notes(*(run.metrics for variant in study.scored for run in variant.finished))
    yield from _versions(study)
    if unfinished := [variant for variant in study.ranked if len(variant.finished) < len(variant.runs)]:
        yield f"Not every run of {_listed(unfinished)} finished."


def _versions(study: Study) -> Iterator[str]:
    """Says which runs come from other code, data or checkpoints than the rest."""
    for key in VERSION_KEYS:
        if key in study.keys:
            latest = max(variant.facts[key] for variant in study.variants)
            yield (
                f"These runs come from {latest} versions of the {key.removesuffix('_version')}, which are never pooled."
                f" To compare only those of the latest, add {key}={latest} to ssd report."
            )
    reused: dict[str, dict[Variant, None]] = {}
    for variant in study.ranked:
        for run in variant.runs:
            if run.reused:
                reused.setdefault(run.reused.changes, {})[variant] = None
    for changes, variants in reused.items():
        yield f"Runs of {_listed(list(variants))} are reused from before {changes}."


def _named(variant: Variant) -> str:
    return f"#{variant.number} ({variant.name})"


def _listed(variants: Sequence[Variant]) -> str:
    if len(variants) <= 2:
        return " and ".join(map(_named, variants))
    return listing((f"#{variant.number}" for variant in variants), 12)

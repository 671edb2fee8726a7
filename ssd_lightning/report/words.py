"""A study's conclusion in plain words."""

from collections.abc import Iterator, Sequence

from ssd_lightning.errors import listing
from ssd_lightning.report.study import Study
from ssd_lightning.report.variant import Variant


def conclusion(study: Study) -> list[str]:
    return [*_verdict(study), *_promotion(study), *_caveats(study)]


def _verdict(study: Study) -> Iterator[str]:
    if not study.scored:
        yield "No variant finished with a score."
        return
    if study.on_test:
        yield "These are test scores, so the rows are not ranked: choose among variants on validation data."
        return
    best, *others = study.scored
    score = f"{study.monitor} {best.score:.3f}" + (f" ± {best.margin:.3f}" if best.margin is not None else "")
    if not others:
        yield f"{best.name} has {score}."
    elif not study.noise:
        yield f"The highest score is that of {_named(best)}, with {score}."
        apart = "The variants were not all scored on the same images by the same figure, so there is no verdict."
        yield apart if best.evidence else "These figures come from the labels alone: train to see if accuracy follows."
    else:
        tied, cheapest = study.contenders[1:], study.cheapest
        yield f"The best is {_named(best)}, with {score}."
        if not tied:
            yield "Every other variant is worse by more than the noise."
            return
        worse = len(others) - len(tied)
        rest = f" The other {'one is' if worse == 1 else f'{worse} are'} worse by more than the noise." * bool(worse)
        rest = rest or " That takes more validation images or seeds, or fewer variants."
        yield f"{_listed(tied) if worse or len(tied) == 1 else 'The others'} cannot be told from it.{rest}"
        if cheapest:
            figures = cheapest.metrics
            costs = f"{figures['anchors']:,} default boxes and {figures['parameters']:,} parameters"
            who = "the best itself" if cheapest is best else _named(cheapest)
            yield f"The cheapest of those that may be best is {who}: {cheapest.latency:.1f} ms an image, {costs}."


def _promotion(study: Study) -> Iterator[str]:
    promoted = [variant for variant in study.scored if variant.before is not None]
    if len(promoted) > 1 and not study.on_test:
        before = sorted(promoted, key=lambda variant: -(variant.before or 0))
        order = ", ".join(f"#{variant.number}" for variant in before)
        yield "Fine-tuning kept their order." if before == promoted else f"Before fine-tuning, their order was {order}."
    if lost := [variant for variant in promoted if (variant.score or 0) < (variant.before or 0)]:
        yield f"{_listed(lost)} scored higher before fine-tuning."


def _caveats(study: Study) -> Iterator[str]:
    if study.noise and (deviation := study.noise.seed_deviation) is not None:
        yield f"From seed to seed, a run's score has a standard deviation of {deviation:.3f}."
    elif study.noise:
        remedy = " Sweep seed=0,1,2 to measure it." * (
            "optimizer._target_" in study.variants[0].facts and "from" not in study.keys
        )
        yield f"With one seed, seed noise is unmeasured: only the choice of images is allowed for.{remedy}"
    if study.noise and len(study.scored) > 1 and all(each.facts.get("backbone.frozen") for each in study.scored):
        yield "The backbone was frozen. Training it can reorder variants that differ only in k or in their boxes' size."
    if study.mixed_code:
        yield "These runs did not all come from the same source code."
    if unfinished := [variant for variant in study.ranked if len(variant.finished) < len(variant.runs)]:
        yield f"Not every run of {_listed(unfinished)} finished."


def _named(variant: Variant) -> str:
    return f"#{variant.number} ({variant.name})"


def _listed(variants: Sequence[Variant]) -> str:
    if len(variants) <= 2:
        return " and ".join(map(_named, variants))
    return listing((f"#{variant.number}" for variant in variants), 12)

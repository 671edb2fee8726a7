"""What each swept key does to the score, from all the variants that differ in that key alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, groupby, islice, product
from typing import TYPE_CHECKING, Any

from ssd_lightning.evaluation.noise import SIGNIFICANCE_LEVEL
from ssd_lightning.report.variant import Variant
from ssd_lightning.runs.differences import VERSION_KEYS

if TYPE_CHECKING:
    from ssd_lightning.report.study import Study

MOST_VALUES = 12  # a key with more, as a search leaves, has no effects
_MOST_STATED = 3  # effects of one key, and interactions
_NO_SETTINGS = (*VERSION_KEYS, "from", "sweep", "run")

Values = tuple[tuple[str, Any], ...]  # one key and its value, or several keys that were swept in pairs
Weights = dict[Variant, float]


@dataclass
class Difference:
    """A difference in score, and half the width of its 95% interval."""

    size: float
    margin: float

    @property
    def is_significant(self) -> bool:
        return abs(self.size) > self.margin

    def __str__(self) -> str:
        low, high = 100 * (self.size - self.margin), 100 * (self.size + self.margin)
        return f"{100 * self.size:+z.1f} points, from {low:+.1f} to {high:+.1f}"


@dataclass
class Effect:
    """What changing a key from its `reference` value does, on average over the values of the other keys."""

    value: Values
    reference: Values
    difference: Difference

    @property
    def keys(self) -> list[str]:
        return [key for key, _ in self.value]

    @property
    def name(self) -> str:
        return f"{as_typed(self.value)} over {as_typed(self.reference)}"


def as_typed(values: Values) -> str:
    return " ".join(f"{key}={value}" for key, value in values if value != "")


def difference(study: Study, weights: Mapping[Variant, float], level: float = SIGNIFICANCE_LEVEL) -> Difference:
    """Returns a weighted sum of variants' scores, whose weights add up to 0."""
    assert study.noise
    terms = [(weight, study.replicates(variant)) for variant, weight in weights.items()]
    size = sum(weight * replicates.mean for weight, replicates in terms)
    return Difference(size, study.noise.of_contrast(terms).margin(level))


def key_effects(study: Study) -> list[Effect]:
    """Returns the effect of each value of each key, over that key's first value or the baseline's."""
    if study.is_ablation and study.baseline and not study.on_test:
        return [_from_baseline(each, study.baseline, change) for each, change in study.differences.items()]
    return [
        Effect(value, reference, difference(study, weights))
        for reference, *others in _factors(study)
        for value in others
        if (weights := _matched_weights(study, study.scored, value, reference))
    ]


def interactions(study: Study) -> Iterator[tuple[Effect, dict[Values, Difference]]]:
    """Yields, for each pair of keys that interact, the effect that changes most, at two values of the other key.

    All the tests share one risk of 5%, by Bonferroni's correction.
    """
    tests = []
    for pair, (first, second) in enumerate(combinations(_factors(study), 2)):
        for value, other in product(first[1:], second[1:]):
            conditional = {
                condition: _matched_weights(study, _having(study.scored, condition), value, first[0])
                for condition in (second[0], other)
            }
            if all(conditional.values()):
                change = conditional[other] | {variant: -weight for variant, weight in conditional[second[0]].items()}
                tests.append((pair, value, first[0], conditional, change))

    strongest = {}
    results = [(difference(study, test[-1], SIGNIFICANCE_LEVEL / len(tests)), test) for test in tests]
    for result, (pair, value, reference, conditional, _) in sorted(results, key=lambda each: abs(each[0].size)):
        if result.is_significant:
            strongest[pair] = Effect(value, reference, result), conditional
    for effect, conditional in sorted(strongest.values(), key=lambda found: -abs(found[0].difference.size)):
        yield effect, {condition: difference(study, weights) for condition, weights in conditional.items()}


def effect_sentences(study: Study) -> Iterator[str]:
    """Yields the conclusion's statements about the baseline, each key's largest effects, and interactions."""
    if study.baseline:
        yield f"The baseline is #{study.baseline.number} ({study.baseline.name}), with {study.baseline.score:.3f}."
    elif study.is_ablation:
        yield "The baseline has no score here, so there are no differences from it."
    for _, group in groupby(study.effects, key=lambda effect: effect.keys):
        effects = list(group)
        largest = sorted(effects, key=lambda effect: -abs(effect.difference.size))[:_MOST_STATED]
        yield from (f"{effect.name}: {effect.difference}." for effect in effects if effect in largest)
    for effect, by_condition in islice(interactions(study), _MOST_STATED):
        cases = [f"{100 * each.size:+z.1f} points with {as_typed(values)}" for values, each in by_condition.items()]
        yield f"Two keys interact: {effect.name} gives {', but '.join(cases)}."


def _from_baseline(variant: Variant, baseline: Variant, change: Difference) -> Effect:
    keys = list(variant.changes_from(baseline))
    return Effect(_values(variant, keys), _values(baseline, keys), change)


def _factors(study: Study) -> list[list[Values]]:
    """Returns the values of each key, starting with the reference. Keys that only change together are one factor."""
    # The variants that a race has kept would credit their values with the losers' absence.
    if not study.noise or study.on_test or study.all_zero or study.screened_out:
        return []
    variants = [variant for variant in study.variants if variant.score is not None]
    if study.baseline in variants:
        variants.insert(0, study.baseline)
    keys = [key for key in study.keys if key not in _NO_SETTINGS and len(study.values_of(key)) > 1]
    factors, taken = [], set()
    for key in sorted(keys, key=lambda key: -len(study.values_of(key))):
        if key not in taken:
            together = [other for other in keys if other == key or _decides(key, other, variants)]
            taken.update(together)
            values = dict.fromkeys(_values(variant, together) for variant in variants)
            factors.append([each for each in values if as_typed(each)])
    factors.sort(key=lambda values: keys.index(values[0][0][0]))
    return [values for values in factors if 1 < len(values) <= MOST_VALUES]


def _decides(key: str, other: str, variants: Sequence[Variant]) -> bool:
    """Returns whether all variants read `key`, and each of its values goes with one value of `other`."""
    pairs = {(variant.swept[key], variant.swept[other]) for variant in variants}
    return "" not in dict(pairs) and len(dict(pairs)) == len(pairs)


def _matched_weights(study: Study, variants: Sequence[Variant], value: Values, reference: Values) -> Weights:
    """Returns the weights that give the mean difference between variants that agree in all other keys."""
    sides = [_having(variants, value), _having(variants, reference)]
    others = [key for key in study.keys if key not in dict(value)]
    # A key that one side does not read, such as one matcher's threshold, is averaged over or held at the baseline's.
    unread = [key for key in others if any(all(variant.swept[key] == "" for variant in side) for side in sides)]
    cells: dict[Values, tuple[list[Variant], list[Variant]]] = defaultdict(lambda: ([], []))
    for number, side in enumerate(sides):
        for variant in side:
            held = study.baseline or variant
            if all(held.swept[key] == "" or variant.swept[key] in ("", held.swept[key]) for key in unread):
                cells[_values(variant, [key for key in others if key not in unread])][number].append(variant)
    matched = [cell for cell in cells.values() if all(cell)]
    return {
        variant: sign / len(side) / len(matched)
        for cell in matched
        for sign, side in zip((1, -1), cell, strict=True)
        for variant in side
    }


def _having(variants: Sequence[Variant], values: Values) -> list[Variant]:
    return [variant for variant in variants if all(variant.swept[key] == value for key, value in values)]


def _values(variant: Variant, keys: Sequence[str]) -> Values:
    return tuple((key, variant.swept[key]) for key in keys)

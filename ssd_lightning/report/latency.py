"""The latency of variants, and the choice of the cheapest among those that score as well as the best."""

import json
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from ssd_lightning.files import read_json
from ssd_lightning.report.variant import Variant

NEAR_THE_BEST = 0.03  # a fraction of the best score; where the noise is large, a tie alone may hide a large gap
_SAME_SPEED = 1.1  # two timings of one model can differ by this factor
_BACKBONE_KEYS = (
    "backbone.",
    "data.size",
    "data.keep_aspect",
    "data.tile",
    "trainer.precision",
    "trainer.accelerator",
    "code_version",
)


def latencies(variants: Sequence[Variant]) -> dict[Variant, float]:
    """Returns the milliseconds that each timed variant takes for one image.

    Each group of runs times its backbone again, with a different result. So that this does not decide which variant
    is faster, those that run the same stages of the same backbone on the same hardware all get its best time.
    """
    by_backbone: dict[str, dict[Variant, list[tuple[float, float]]]] = defaultdict(dict)
    for variant in variants:
        timed = [evaluation for evaluation in variant.evaluations if evaluation["latency"]]
        if not timed:
            continue
        config = {key: value for key, value in variant.config.items() if key.startswith(_BACKBONE_KEYS)}
        timed_separately = bool(timed[0].get("backbone_latency"))
        backbone = [config, timed[0].get("backbone_stages", 0), _hardware(variant), timed_separately]
        timings = [(evaluation.get("backbone_latency", 0), evaluation["latency"] or 0) for evaluation in timed]
        by_backbone[json.dumps(backbone, sort_keys=True)][variant] = timings

    result = {}
    for group in by_backbone.values():
        best_backbone_time = min(backbone_time for timings in group.values() for backbone_time, _ in timings)
        for variant, timings in group.items():
            result[variant] = best_backbone_time + fmean(total - backbone_time for backbone_time, total in timings)
    return result


def find_cheapest(contenders: Sequence[Variant], monitor: str) -> Variant | None:
    """Returns the fastest contender that scores nearly as much as the first, which is the best and may be the result.

    Among those that are about as fast and no slower than the best, it has the fewest parameters and then the fewest
    default boxes. Returns None unless all the contenders were timed on the same hardware.
    """
    latency = {variant: variant.latency for variant in contenders if variant.latency}
    if len(latency) < len(contenders) or len({_hardware(variant) for variant in contenders}) != 1:
        return None
    best = contenders[0]
    lowest_score = (1 - NEAR_THE_BEST) * best.metrics[monitor]
    close = [variant for variant in contenders if variant.metrics[monitor] >= lowest_score]
    limit = min(latency[best], _SAME_SPEED * min(latency[variant] for variant in close))
    fast = [variant for variant in close if latency[variant] <= limit]
    return min(fast, key=lambda variant: (variant.metrics["parameters"], variant.metrics["anchors"]))


def _hardware(variant: Variant) -> str:
    """Returns a key that is equal for variants whose runs had the same kinds of CPU and GPU."""
    machines = set()
    for run in variant.finished:
        path = run.folder / "environment.json"
        environment = read_json(path) if path.exists() else {}
        machines.add(json.dumps([environment.get("cpu"), environment.get("gpus", [])[:1]]))
    return " ".join(sorted(machines))

"""What a CPU can run of a GPU's steps: padding, gradients computed ahead, and the choice of who is replayed."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from ssd_lightning.training import SSDMatcher, SSDModule, graphed_steps
from tests.helpers import assert_same
from tests.training.test_module import RECIPES, SMALL, fit, state

PLAIN_STEPS = SSDModule.steps.func


class NotRecording:
    side_by_side = staticmethod(iter)
    is_recording = False

    def __init__(self, device):
        pass

    def run(self, key, function, inputs, generators=()):
        hash(key)
        return function(inputs)


@contextmanager
def drawing_from(generator):
    with torch.random.fork_rng([]):
        torch.set_rng_state(generator.get_state())
        yield


@property
def graphed_steps_of(module):
    if "graphed" not in vars(module):
        plain = PLAIN_STEPS(module)
        module.graphed = graphed_steps.GraphedSteps(plain.networks, plain.shared, module.trainer)
    return module.graphed


@pytest.fixture
def graphed(monkeypatch):
    def run(*arguments, **settings):
        with monkeypatch.context() as patch:
            patch.setattr(graphed_steps, "CudaGraphs", NotRecording)
            patch.setattr(graphed_steps, "drawing_from", drawing_from)
            patch.setattr(SSDModule, "steps", graphed_steps_of)
            return fit(*arguments, **settings)

    return run


@pytest.mark.parametrize(("frozen", "accumulated"), [(True, 1), (False, 2)])
def test_they_give_the_weights_and_metrics_of_plain_steps(graphed, frozen, accumulated):
    settings = {"max_epochs": 1, "accumulate_grad_batches": accumulated}
    ours, plain = graphed(RECIPES, frozen, **settings), fit(RECIPES, frozen, **settings)
    assert_same(state(ours), state(plain))
    for one, other in zip(ours.members, plain.members, strict=True):
        assert one.training_metrics == other.training_metrics != {}
        assert one.figures == other.figures


def test_only_a_class_that_says_it_is_capturable_is_given_padded_targets(graphed):
    padded = {}

    class Own(SSDMatcher):
        def __call__(self, anchors, targets, predictions):
            padded[type(self).__name__] = bool((targets.labels < 0).any())
            return super().__call__(anchors, targets, predictions)

    class Capturable(Own):
        capturable = True

    class ItsChild(Capturable):
        pass

    graphed([replace(SMALL, matcher=kind()) for kind in (Own, Capturable, ItsChild)], max_epochs=1)
    assert padded == {"Own": False, "Capturable": True, "ItsChild": False}

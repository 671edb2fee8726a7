"""Evaluating, fitting and pruning default boxes, without training."""

"""Evaluating and fitting default boxes on labels alone, without training."""

"""Judging and fitting default boxes on labels alone."""

"""Hydra's side of a command: from overrides to jobs. No other package knows Hydra."""

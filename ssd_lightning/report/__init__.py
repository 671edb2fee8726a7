"""Turns the folders of sweeps into results: a study of their variants, and its tables, plots and pages."""

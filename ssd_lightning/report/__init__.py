"""From sweeps' folders to a conclusion: variants, verdicts, plots and the page."""

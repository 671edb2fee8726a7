"""Plots: interactive ones for the pages, which Plotly draws, and PNG files, which matplotlib draws."""

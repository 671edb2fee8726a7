"""Boxes drawn on images, and plots as picture files."""

"""Comparisons, tables, charts and the model card."""

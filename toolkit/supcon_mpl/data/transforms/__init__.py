"""Batched augmentations, forgeries and degradations."""

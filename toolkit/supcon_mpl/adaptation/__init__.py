"""Adapting a trained detector to an unlabeled pool."""

"""Evaluation of a detector on shard sets: predictions, metrics and thresholds."""

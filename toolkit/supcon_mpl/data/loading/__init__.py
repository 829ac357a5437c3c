"""Sampling, decoding and batching of the selected samples."""

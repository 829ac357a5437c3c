"""Inference with a trained detector: prediction, export, serving and test-time adaptation."""

"""Extraction of aligned faces from videos and images into WebDataset shards."""

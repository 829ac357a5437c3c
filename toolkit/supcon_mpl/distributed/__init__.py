"""Ranks, collectives and hardware: the only importer of torch.distributed."""

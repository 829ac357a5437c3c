"""DeepSpeed engines, CUDA graphs, compilation and loss scaling: the only importer of DeepSpeed."""

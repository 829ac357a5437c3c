"""Sample selection, loading and transforms. This package is the only importer of DALI."""

"""Faster equivalents of some layers on a CPU."""

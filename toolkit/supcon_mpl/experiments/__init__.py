"""Protocols: which runs to make."""

"""Errors, signals, console output, tables and file names, which every layer uses."""

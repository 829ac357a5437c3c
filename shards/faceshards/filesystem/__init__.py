"""Output directories, remote files and the retry policy."""

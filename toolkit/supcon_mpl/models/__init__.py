"""The detector network and its storage format."""

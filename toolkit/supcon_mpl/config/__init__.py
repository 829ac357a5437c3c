"""The schema of all settings, and the YAML files and overrides that set them."""

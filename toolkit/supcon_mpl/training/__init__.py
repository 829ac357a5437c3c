"""The trainer: stages, checkpoints, monitoring, model selection and the run directory."""

"""Training methods. Each defines its entire training step, and its settings."""

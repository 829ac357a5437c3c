"""Selection of the samples for training, validation and testing."""

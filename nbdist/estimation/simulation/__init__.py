"""A training step on tensors that hold no data. It imports torch, so it gets its own process."""

"""`mmaops.compile`: fused decode steps for a transformers model's `generate`."""

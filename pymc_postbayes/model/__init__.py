"""Models with losses: declaring them, finding them again, and rewriting the model."""

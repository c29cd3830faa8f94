"""The MMD loss of a simulator: deterministic, and so accurate that its error does not show."""

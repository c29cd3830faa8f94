"""Decisions that hold up when the predictive distribution is somewhat wrong."""

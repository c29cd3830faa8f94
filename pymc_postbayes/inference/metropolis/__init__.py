"""Metropolis chains with independent proposals, which are scored in batches and never compiled."""

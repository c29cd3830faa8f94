"""Distributions known only through their draws: simulating, comparing and emulating them."""

"""Losses: small immutable descriptions that become functions of θ when bound to a data term."""

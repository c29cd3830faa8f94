"""The posterior bootstrap: each draw minimises the loss under random row weights."""

"""Every public call beside its peer: cold, cached and repeated, at three sizes."""

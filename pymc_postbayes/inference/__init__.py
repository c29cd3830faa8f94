"""Drawing from a generalised posterior: exactly, by MCMC, or by the bootstrap."""

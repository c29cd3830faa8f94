"""Covariates that were measured with error."""

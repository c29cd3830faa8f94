"""What every method shares: the data term, the objective and the weighted minimiser."""

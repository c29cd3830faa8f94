"""What the defaults learn from the data: a robust pilot fit, learning rates and guards."""

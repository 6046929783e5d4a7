"""Optimizers whose step() uses the gradients of all ranks."""

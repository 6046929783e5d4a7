"""Horovod's names and signatures, and every argument that exists only for their sake."""

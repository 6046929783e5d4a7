"""A seeded property test: made-up training loops must equal a plain one-process reference."""

"""Says where a step's time goes, and what would shorten it most."""

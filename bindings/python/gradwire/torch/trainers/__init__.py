"""What the plugins for other packages' trainers share."""

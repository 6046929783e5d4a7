"""Every benchmark that the manual quotes: its job, its peers and its targets, each stated once."""

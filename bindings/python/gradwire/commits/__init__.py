"""An elastic job's commits: on each host's disk, with copies of what only one rank has."""

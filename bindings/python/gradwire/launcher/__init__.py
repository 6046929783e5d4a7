"""gradwire-run: starts mpirun, and in an elastic job starts it again as hosts come and go."""

"""The parts of bench/compare: what it runs, how, and the tables and plots that it makes."""

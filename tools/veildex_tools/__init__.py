"""What people run: the command line, and the benchmarks, evaluation and de-duplication behind it."""

"""Search a snapshot: what each strategy promises and costs, which to use, and the threads that run it."""

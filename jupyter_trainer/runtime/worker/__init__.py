"""The worker: the process on each node that takes jobs in turn, and starts and watches their ranks."""

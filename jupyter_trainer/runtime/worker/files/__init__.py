"""A remote job's files on its node: how they arrive, and which of them go back."""

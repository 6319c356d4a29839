"""Applies a job's results to the notebook: its variables, its changes in place and its exception."""

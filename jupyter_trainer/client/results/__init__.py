"""Brings the results of a job that has ended into the notebook, or into a file."""

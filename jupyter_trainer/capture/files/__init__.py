"""Finds the files that a remote job needs, and puts back those that it has written."""

"""Moves variables to a job and its changes back; docs/architecture.md explains how.

Stored jobs refer to the `rebuild_*`, `restore_*` and `fill_*` functions and to `Patch` by module and name, so
those keep their place and their arguments.
"""

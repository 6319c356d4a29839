"""Debugging a job: the tunnel to its debugpy, and what an editor needs to attach."""

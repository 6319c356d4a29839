"""Exports jobs, and patches compiled workflows, for pipelines that run without the notebook."""

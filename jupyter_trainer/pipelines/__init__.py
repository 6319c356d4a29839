"""For pipelines that run without the notebook."""

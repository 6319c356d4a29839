"""Debugging from a cell: the offer of a debugger, and the bridge to that of JupyterLab."""

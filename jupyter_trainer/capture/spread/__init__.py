"""`--scatter` and `--gather` in the notebook. `runtime/variables/parts.py` says how their values travel."""

"""The notebook's side of a sweep's dealers and lanes, which are in `runtime/sweep/`."""

"""The notebook's side of a job: it turns a cell into a payload, and a job's results into variables and files."""

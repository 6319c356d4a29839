"""The notebook's side of the workers: finding one for a job, the connection to it, and supervising the job there."""

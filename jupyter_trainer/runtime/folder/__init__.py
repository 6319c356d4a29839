"""The files of a job, which a worker and the notebook both read."""

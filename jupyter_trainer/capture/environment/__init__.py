"""Works out the packages, preloaded libraries and hash seed of a job's Python."""

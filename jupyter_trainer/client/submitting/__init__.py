"""From options and some work to a started job."""

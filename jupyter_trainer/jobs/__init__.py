"""A job is a folder. Everything that shows or controls a job reads it from here."""

"""This release's number. Jobs are stored with it, as a worker serves only the release that has started it."""

__version__ = "0.2.0"

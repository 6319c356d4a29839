"""Code that is copied into exports. It runs where this package is not installed."""

"""Turns a cell into a payload: finds the variables and settings that it needs, and pickles them."""

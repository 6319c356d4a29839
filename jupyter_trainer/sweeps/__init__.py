"""`--sweep`: one cell, run once for each combination of some variables' values."""

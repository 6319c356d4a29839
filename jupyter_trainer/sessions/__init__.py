"""Sessions as the user meets them: their cells, fetching what they keep, and their end."""

"""The one table of options, and the ways to give them: a magic line, a shell, config files."""

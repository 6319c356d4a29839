"""The commands, for both `%train COMMAND` and `jupyter trainer COMMAND`."""

from . import comparing, jobs, pipelines, sessions, setup, watching  # noqa: F401  Each adds its commands to the table.
from .dispatch import COMMANDS, overview, parser_for, run

__all__ = ["COMMANDS", "overview", "parser_for", "run"]

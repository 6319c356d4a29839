"""A job's packages: a cached folder that lies over the job's own Python, filled by pip or by the notebook."""

from .environments import environment, lasting_cache, other_versions

__all__ = ["environment", "lasting_cache", "other_versions"]

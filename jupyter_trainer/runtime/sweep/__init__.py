"""The workers that see a sweep through without its notebook: one *dealer*, and the *lanes* that run its trials."""

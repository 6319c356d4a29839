"""One Optuna study over several ranks. This is imported only where a cell has Optuna already."""

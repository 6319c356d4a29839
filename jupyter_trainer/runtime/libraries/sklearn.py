"""scikit-learn."""

from typing import Any

from . import Library, Setting


def _write_sklearn(sklearn: Any, settings: dict[str, Any]) -> None:
    sklearn.set_config(**{key: value for key, value in settings.items() if key in sklearn.get_config()})


LIBRARY = Library(settings={"sklearn": Setting("sklearn", lambda m: m.get_config(), _write_sklearn)})

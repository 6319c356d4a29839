"""Zarr. Checked with 3.1. An array reads as zeros where its files are missing, so its folder must be in the job."""

from typing import Any

from ..variables import paths
from ..variables.reducing import Outbound
from . import Library


def _note_folder(store: Any, out: Outbound) -> None:
    paths.stands_on(out, str(store.root.absolute()))


LIBRARY = Library(reducers={"zarr.storage.LocalStore": _note_folder})

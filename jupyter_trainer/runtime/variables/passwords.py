"""Keeps what the user has typed at a job's `getpass()`. Both sides know it, so results refer to it by a number."""

_FIRST = -100
"""The first number for a password, well apart from those of a ledger."""

typed: dict[int, str] = {}


def remember(ticket: str, password: str) -> None:
    # Python shares one object for all uses of a single character.
    if len(password) > 1:
        typed[_FIRST - int(ticket, 16)] = password


def is_typed(value: object) -> bool:
    return any(value is each for each in typed.values())


def is_its_number(number: int) -> bool:
    return number <= _FIRST

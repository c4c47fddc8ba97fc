"""Collects the ops that a model has and tinyfuse lacks, so that one message names them all."""


def summary_of(error: Exception) -> str:
    """Its type and its first line, as a reason."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


class Refusals:
    """The ops that could not be imported, each with its first place and its reason."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, str], list[str]] = {}

    def add(self, op: str, place: str, reason: str) -> None:
        """An empty reason means that the op is unknown."""
        self._places.setdefault((op, reason.rstrip(".")), []).append(place)

    def __bool__(self) -> bool:
        return bool(self._places)

    def __str__(self) -> str:
        lines = []
        for (op, reason), places in self._places.items():
            more = f" and {len(places) - 1} more" if len(places) > 1 else ""
            where = f" (at {places[0]}{more})" if places[0] else ""
            lines.append(f"  {op}{where}: {reason or 'it is not supported'}")
        return "\n".join(lines)

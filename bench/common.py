"""What the scripts here share: where the built programs are, and reading passages of text."""

import json
import sys
from pathlib import Path

BUILD = Path(__file__).resolve().parent.parent / "build"


def require_program(path: Path) -> str:
    if not path.is_file():
        sys.exit(f"error: {path} does not exist. Run `make bench`, or give its path with --binary.")
    return str(path.resolve())


def read_passages(path: Path) -> list[str]:
    """The `text` of each line of a JSON Lines file."""
    try:
        with path.open(encoding="utf-8") as lines:
            passages = [json.loads(line)["text"] for line in lines if line.strip()]
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f'error: {path}: cannot read it as lines of {{"text": ...}}: {error!r}')
    if not passages:
        sys.exit(f"error: {path}: it holds no passages")
    return passages

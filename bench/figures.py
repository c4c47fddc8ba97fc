"""Measures the figures that the docs give, and writes their tables and charts.

    python3 bench/figures.py speed decode --passages lambada_test.jsonl
    python3 bench/figures.py speed --raw FOLDER --no-run    # what another machine measured

parts.py lists each part's scripts. One that fails leaves its tables alone, and the status is 1.
"""

import argparse
import json
import os
import shutil
import sys
import time
from pathlib import Path

import pages
from common import BUILD, ROOT, read_passages, script_parser
from machine import describe_machine
from parts import MODELS, PARTS, Script
from tables import Table, blocks_in
from turns import run_in_turns

RECORD = "record.json"  # in a part's folder: the machine, the models' folders and each status


def command_of(script: Script, places: dict[str, str], folder: Path) -> list[str]:
    words = script.command.split()
    words = [str(folder / word[4:]) if word.startswith("RAW/") else word for word in words]
    return [sys.executable, *(places.get(word, word) for word in words)]


def measure(name: str, folder: Path, args: argparse.Namespace) -> None:
    part, models, start = PARTS[name], dict(args.model), time.monotonic()
    places = models | {"PASSAGES": str(args.passages)}
    commands = {key: command_of(script, places, folder) for key, script in part.scripts.items()}
    paths = os.pathsep.join(filter(None, [str(ROOT / "bench"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | part.environment | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    statuses: dict[str, int] = {}
    record = {"machine": describe_machine(), "models": models, "statuses": statuses}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / RECORD).write_text(json.dumps(record, indent=2))
    print(f"{name}: measuring for about {part.seconds} s, into {folder}", flush=True)
    for key, status in run_in_turns(commands, environment, folder, args.limit):
        statuses[key] = status
        (folder / RECORD).write_text(json.dumps(record, indent=2))  # in case the run is cut short
        print(f"{name}: {key} has status {status}, at {time.monotonic() - start:.0f} s", flush=True)


def write(name: str, folder: Path, root: Path, keeps_failed: bool) -> bool:
    """Puts a part's raw output into the docs under `root`, and says whether all of it was sound."""
    record = json.loads((folder / RECORD).read_text())
    tables: dict[str, Table] = {}
    spoiled: set[str] = set()
    for key, script in PARTS[name].scripts.items():
        output = (folder / f"{key}.out").read_text(encoding="utf-8", errors="replace")
        for hub_name, place in sorted(record["models"].items(), key=lambda pair: -len(pair[1])):
            output = output.replace(place, hub_name)
        printed = blocks_in(output)
        is_sound = keeps_failed or record["statuses"].get(key) == 0
        for title in script.tables.split():
            if is_sound and title in printed:
                table = Table.parse(printed[title])
                tables.setdefault(title, Table(table.head, [])).rows.extend(table.rows)
            else:
                spoiled.add(title)
                print(
                    f"error: {key} failed, so the table {title} stays as it was. "
                    f"See {folder / key}.out and .err.",
                    file=sys.stderr,
                )
        if script.picture and spoiled.isdisjoint(script.tables.split()):
            shutil.copyfile(folder / script.picture, root / "docs" / script.picture)
    sound = {title: str(table) for title, table in tables.items() if title not in spoiled}
    if sound:
        pages.write_blocks(root, sound)
        pages.note_machine(root, name, record["machine"])
    if not spoiled:
        pages.note_current(root, name)
    return not spoiled


def local_model(text: str) -> tuple[str, str]:
    name, _, folder = text.partition("=")
    if name not in MODELS:
        raise argparse.ArgumentTypeError(f"{name} is none of {', '.join(MODELS)}")
    if not folder or not Path(folder).is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {folder!r}")
    return name, os.path.abspath(folder)


def parse_arguments() -> argparse.Namespace:
    parser = script_parser(__doc__)
    add = parser.add_argument
    listed = ", ".join(f"{name} ({part.seconds} s)" for name, part in PARTS.items())
    add("parts", nargs="*", metavar="PART", help=f"{listed}; with none, it only redraws")
    add("--passages", type=os.path.abspath, metavar="FILE", help="JSON Lines, each with a `text`")
    add(
        "--model",
        type=local_model,
        action="append",
        default=[],
        metavar="NAME=FOLDER",
        help=f"a folder in place of one of {', '.join(MODELS)}",
    )
    add("--raw", type=Path, default=BUILD / "figures", metavar="FOLDER", help="of raw output")
    add("--no-run", action="store_true", help="only write the raw output into the docs")
    add("--keep-failed", action="store_true", help="take the tables of failed scripts too")
    add("--limit", type=float, default=570, metavar="SECONDS", help="of a part; default: 570")
    args = parser.parse_args()
    for name in args.parts:
        if name not in PARTS:
            parser.error(f"{name} is not a part; they are {', '.join(PARTS)}")
        if not args.no_run and any("PASSAGES" in x.command for x in PARTS[name].scripts.values()):
            read_passages(Path(args.passages or parser.error(f"{name} needs --passages")))
    return args


def main() -> int:
    args = parse_arguments()
    is_sound = True
    for name in args.parts or [None]:
        try:
            if name:
                folder = args.raw.resolve() / name
                if not args.no_run:
                    measure(name, folder, args)
                is_sound &= write(name, folder, ROOT, args.keep_failed)
            pages.redraw(ROOT)
        except (OSError, ValueError) as error:  # The later parts are still worth measuring.
            print(f"error: {error}", file=sys.stderr)
            is_sound = False
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())

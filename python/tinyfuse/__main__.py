"""The tinyfuse command. The compiled module parses every command, and runs all but two."""

import os
import signal
import sys

from . import _core


def main() -> int:
    # Python's handler would only set a flag, which nothing looks at until the command ends.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        status, command = _core.run_command_line([os.fsencode(word) for word in sys.argv])
        if command.name == "chat":
            from ._terminal import chat

            return chat(command)
        if command.name == "serve":
            from ._server.command import serve

            return serve(command)
    except (_core.Error, UnicodeDecodeError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return status


if __name__ == "__main__":
    sys.exit(main())

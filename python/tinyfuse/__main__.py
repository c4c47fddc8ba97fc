"""The tinyfuse command."""

import os
import signal
import sys

from . import _core


def main() -> int:
    # Python's handler would only set a flag, which nothing looks at until the command ends.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _core.run_command_line([os.fsencode(word) for word in sys.argv])


if __name__ == "__main__":
    sys.exit(main())

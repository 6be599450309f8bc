"""The installed command: `pocketlm train ...` does what `python train.py ...` does."""

import sys
from importlib import import_module

from pocketlm import SCRIPTS, __version__

USAGE = f"usage: pocketlm {{{','.join(SCRIPTS)}}} [flags]; each command has its own --help"


def main(argv: list[str] | None = None) -> None:
    command, *flags = (sys.argv[1:] if argv is None else argv) or [""]
    if command == "--version":
        print(f"pocketlm {__version__}")
    elif command in ("-h", "--help"):
        print(USAGE)
    elif (script := command.replace("-", "_")) in SCRIPTS:
        import_module(f"pocketlm.{script}").main(flags)
    else:
        sys.exit(USAGE)


if __name__ == "__main__":
    main()

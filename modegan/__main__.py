"""The command line."""

import argparse

from modegan.check import check


def main() -> None:
    parser = argparse.ArgumentParser(prog="modegan", description="Tools for finding mode collapse.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="compare every op with its reference, and time both")
    parser.parse_args()
    raise SystemExit(0 if check() else 1)


if __name__ == "__main__":
    main()

"""The command line."""

import argparse

from modegan import score
from modegan.check import check


def main() -> None:
    parser = argparse.ArgumentParser(prog="modegan", description="Tools for finding mode collapse.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="compare every op with its reference, and time both")
    score.add_arguments(
        commands.add_parser("score", help="compare generated images with real ones")
    )
    args = parser.parse_args()
    if args.command == "check":
        raise SystemExit(0 if check() else 1)
    try:
        score.score(args)
    except (OSError, ValueError, ImportError) as error:
        raise SystemExit(f"modegan score: {error}") from None


if __name__ == "__main__":
    main()

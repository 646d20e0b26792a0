"""Copies someone else's training script, patches the copy, and runs it."""

import argparse
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch

from common import require, retrofit, training

# These may change when a run resumes.
RUN_OPTIONS = ("steps", "device", "repo", "out", "samples", "features")


@dataclass(frozen=True)
class Upstream:
    """`patch` only inserts lines, by number, so the files must be as at one of `commits`."""

    script: str  # From the repository's root.
    commits: tuple[str, ...]
    patch: Path
    needs: dict[str, str]  # The modules that it imports, and the package of each.
    additions: tuple[Path, ...] = ()  # Files that go beside the script, with retrofit.py.

    def patched_copy(self, repo: Path, out: Path) -> Path:
        """Copies the script's code to `out`, patches it, and makes it importable."""
        source, script = (repo / self.script).resolve(), out.resolve() / self.script
        if not source.is_file():
            raise SystemExit(f"--repo {repo} has no {self.script}: is it the right clone?")
        require(*self.needs, install=" ".join(['".[dev]"', *self.needs.values()]))
        files = re.findall(r"^\+\+\+ b/(.*)", self.patch.read_text(), re.MULTILINE)
        if all(_git(repo, "diff", "--quiet", c, "--", *files).returncode for c in self.commits):
            wanted = f"{', '.join(files)} as at commit {' or '.join(self.commits)}"
            raise SystemExit(f"--repo {repo} must be a git clone with {wanted}")
        if script.is_relative_to(source.parent):
            raise SystemExit(f"--out {out} would put the patched copy inside {source.parent}")
        for file in source.parent.rglob("*.py"):
            copy = script.parent / file.relative_to(source.parent)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        for file in Path(retrofit.__file__), *self.additions:
            shutil.copyfile(file, script.with_name(file.name))
        # Inside another repository, git would take the patch's paths from that one's root.
        ceiling = {"GIT_CEILING_DIRECTORIES": str(out.resolve().parent)}
        applied = _git(out, "apply", "--unidiff-zero", self.patch.resolve(), **ceiling)
        if applied.returncode:
            raise SystemExit(f"cannot apply {self.patch}: {applied.stderr}")
        sys.path.insert(0, str(script.parent))
        return script


def _git(folder: Path, *words: object, **variables: str) -> subprocess.CompletedProcess[str]:
    command = ["git", "-C", *map(str, (folder, *words))]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def argument_parser(description: str, steps: int, out: str, data: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        epilog="Other options go to the repository's own script.",
        parents=[training.argument_parser(description, steps, out)],
        conflict_handler="resolve",
        allow_abbrev=False,
    )
    parser.add_argument("--repo", type=Path, required=True, metavar="PATH", help="your clone")
    parser.add_argument("--data", type=Path, metavar="PATH", help=data)
    parser.add_argument("--width", type=training.positive, help="default: the repository's")
    retrofit.add_loss_options(parser)
    return parser


def gpu_index(device: str) -> int:
    """-1 stands for the CPU. These repositories know no third kind of device."""
    kind, _, index = device.partition(":")
    if device == "cpu":
        return -1
    if kind != "cuda" or not (index or "0").isdigit():
        raise SystemExit(f"--device must be cpu, cuda or cuda:N, got {device!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise SystemExit(f"--device {device}: PyTorch finds {torch.cuda.device_count()} GPUs")
    return int(index or 0)


def given(args: argparse.Namespace, *names: str) -> list[str]:
    """Those of the options that have a value, as words for the patched script."""
    return [f"--{name}={vars(args)[name]}" for name in names if vars(args)[name] is not None]


def run(
    script: Path, args: argparse.Namespace, own: Sequence[object], others: Sequence[str]
) -> retrofit.Progress:
    """Runs a patched script for --steps, with the example's `own` options and the user's `others`.

    The checkpoint is named after the options, so only a run with the same ones resumes from it.
    """
    options = [{k: v for k, v in vars(args).items() if k not in RUN_OPTIONS}, others]
    checkpoint = args.out / f"checkpoint-{zlib.crc32(repr(options).encode()):08x}.pt"
    words = [script, *own, *given(args, "loss", "weight", "steps"), "--checkpoint", checkpoint]
    words = [*map(str, words), *others]
    print("python", shlex.join(words))
    retrofit.seed_all(args.seed)
    try:
        with patch("sys.argv", words):
            runpy.run_path(str(script), run_name="__main__")
    except SystemExit as finished:
        if not hasattr(finished, "progress"):  # The copy has a class `Finished` of its own.
            raise
        return finished.progress
    raise SystemExit(f"{script} ran out of epochs or of full batches before --steps were taken")

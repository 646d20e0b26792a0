"""Runs the training script of someone else's repository, with lines added in memory only."""

import argparse
import ast
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Literal
from unittest.mock import patch

import torch

from common import training

Variables = dict[str, Any]


@dataclass(frozen=True)
class Lines:
    """Code for `file`, at the first statement of `function` that assigns or calls `anchor`.

    `function` is "" for the top level. In place of text, `code` may be a function of ours, which
    is called with the variables at that place.
    """

    file: str
    function: str
    place: Literal["before", "after", "instead of"]
    anchor: str
    code: str | Callable[[Variables], object]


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
    parser.add_argument("--loss", choices=["none", "mode-seeking", "mmm"], default="mmm")
    parser.add_argument("--weight", type=finite, help="of the loss (default: 1, or 2 for mmm)")
    return parser


def finite(text: str) -> float:
    if not abs(float(text)) < float("inf"):
        raise ValueError(text)
    return float(text)


def weight(args: argparse.Namespace) -> float:
    return {"mmm": 2.0}.get(args.loss, 1.0) if args.weight is None else args.weight


def find_script(repo: Path, *candidates: str) -> Path:
    for candidate in candidates:
        if (repo / candidate).is_file():
            return (repo / candidate).resolve()
    raise SystemExit(f"--repo {repo} has no {' or '.join(candidates)}: is it the right clone?")


def gpu_index(device: str) -> int | None:
    """None stands for the CPU. These repositories know no third kind of device."""
    kind, _, index = device.partition(":")
    if device == "cpu":
        return None
    if kind != "cuda" or not (index or "0").isdigit():
        raise SystemExit(f"--device must be cpu, cuda or cuda:N, got {device!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise SystemExit(f"--device {device}: PyTorch finds {torch.cuda.device_count()} GPUs")
    return int(index or 0)


def seed_all(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def cuda_calls_on(device: str) -> Iterator[None]:
    """Keeps code that hard-codes CUDA on the CPU. For a GPU it changes nothing."""
    with ExitStack() as stack:
        if gpu_index(device) is None:
            for kind in (torch.Tensor, torch.nn.Module):
                stack.enter_context(patch.object(kind, "cuda", lambda self, *_, **__: self))
            stack.enter_context(patch("torch.cuda.FloatTensor", torch.FloatTensor))
            stack.enter_context(patch("torch.cuda.set_device", lambda _: None))
        yield


class _Finished(BaseException):
    """Leaves the script's training loop, past any `except Exception`."""


def stop_after(steps: int) -> Callable[[Variables], None]:
    """Code for `Lines`, which ends the script when it is reached for the `steps`-th time."""

    def count(variables: Variables) -> None:
        nonlocal steps
        steps -= 1
        if steps == 0:
            raise _Finished(variables)

    return count


def run(
    script: Path,
    arguments: Sequence[object],
    additions: Sequence[Lines],
    modernize: Callable[[ast.Module], ast.Module] = lambda tree: tree,
) -> Variables:
    """Runs `script` until `stop_after` ends it, and returns the variables at that place.

    Every file that it imports from its own folder goes through `modernize`.
    """
    folder, callbacks = script.parent, [lines.code for lines in additions]
    for lines in additions:  # A clone that differs is found out before the data is read.
        find_script(folder, lines.file)
        _anchor(ast.parse((folder / lines.file).read_bytes()), lines)

    class Loader(SourceFileLoader):
        # Overriding this also keeps __pycache__ out of the clone.
        def get_code(self, fullname: str) -> CodeType:
            tree = modernize(ast.parse(Path(self.path).read_bytes(), self.path))
            mine = [x for x in enumerate(additions) if folder / x[1].file == Path(self.path)]
            anchors = [_anchor(tree, lines) for _, lines in mine]
            for (index, lines), (block, anchor) in zip(mine, anchors, strict=True):
                call = f"__callbacks__[{index}](dict(locals()))"
                _insert(block, anchor, lines.place, call if callable(lines.code) else lines.code)
            return compile(tree, self.path, "exec")

        def exec_module(self, module: ModuleType) -> None:
            exec("import modegan", vars(module))
            vars(module)["__callbacks__"] = callbacks
            super().exec_module(module)

    class Finder:
        @staticmethod
        def find_spec(name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path or [str(folder)])
            if not (spec and spec.origin and Path(spec.origin).is_relative_to(folder)):
                return None
            spec.loader = Loader(name, spec.origin)
            return spec

    main = ModuleType("__main__")
    main.__file__ = str(script)
    # Names such as `model` and `datasets` must mean the clone's files, and only for this run.
    names = {path.stem for path in folder.iterdir() if path.suffix == ".py" or path.is_dir()}
    hidden = _forget(names)
    try:
        with (
            patch("sys.argv", [str(script), *map(str, arguments)]),
            patch("sys.meta_path", [Finder, *sys.meta_path]),
            # For the workers of a DataLoader, where they start afresh instead of forking.
            patch("sys.path", [str(folder), *sys.path]),
            patch.dict(os.environ, PYTHONDONTWRITEBYTECODE="1"),
        ):
            Loader("__main__", str(script)).exec_module(main)
    except _Finished as finished:
        return finished.args[0]
    except ModuleNotFoundError as error:
        raise SystemExit(f"{script} needs {error.name}: see the example's README") from error
    finally:
        _forget(names)
        sys.modules.update(hidden)
    raise SystemExit(f"{script} ran out of epochs or of full batches before --steps were taken")


def _forget(packages: set[str]) -> dict[str, ModuleType]:
    return {n: sys.modules.pop(n) for n in list(sys.modules) if n.split(".")[0] in packages}


def _anchor(tree: ast.Module, lines: Lines) -> tuple[list[ast.stmt], ast.stmt]:
    """Returns the statement, and the block that it is in."""
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    for scope in [f for f in functions if f.name == lines.function] if lines.function else [tree]:
        for block, statement in _statements(scope.body):
            match statement:
                case ast.Assign(targets=[ast.Tuple(elts=names)]) | ast.Assign(targets=names):
                    pass
                case ast.For(target=ast.Tuple(elts=names)):
                    pass
                case ast.Expr(value=ast.Call(func=function)):
                    names = [function]
                case _:
                    continue
            if lines.anchor in map(ast.unparse, names):
                return block, statement
    where = f"{lines.function}() of {lines.file}" if lines.function else lines.file
    raise SystemExit(f"{where} has no `{lines.anchor}`: check out the commit that the README gives")


def _statements(block: list[ast.stmt]) -> Iterator[tuple[list[ast.stmt], ast.stmt]]:
    for statement in block:
        yield block, statement
        if isinstance(statement, (ast.If, ast.For, ast.While, ast.With)):
            yield from _statements(statement.body)
            yield from _statements(getattr(statement, "orelse", []))


def _insert(block: list[ast.stmt], anchor: ast.stmt, place: str, code: str) -> None:
    new = ast.parse(code)
    for node in ast.walk(new):
        ast.copy_location(node, anchor)  # Tracebacks then point to the right place.
    index = block.index(anchor)
    block[index + (place == "after") : index + (place != "before")] = new.body

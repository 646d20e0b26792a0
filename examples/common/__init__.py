"""What the examples share: data, the training loop, and reports."""

from importlib.util import find_spec


def require(*modules: str, install: str = '".[dev]"') -> None:
    """Exits with the command that installs any of `modules` that are missing."""
    if missing := [name for name in modules if find_spec(name) is None]:
        raise SystemExit(f"this example needs {', '.join(missing)}: pip install {install}")


require("PIL", "tqdm")

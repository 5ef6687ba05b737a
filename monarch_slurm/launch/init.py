"""Writes the starter recipes and sbatch files that ship in the package."""

from collections.abc import Iterator
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent


def write_starter_files(target: Path) -> Iterator[tuple[Path, bool]]:
    """Yield each file, and whether it was written. A file that exists is left alone."""
    source = _PACKAGE / "starter"
    if not source.is_dir():
        source = _PACKAGE.parent  # an editable install
    for path in sorted([*source.glob("recipes/**/*.*"), *source.glob("sbatch/*.sbatch")]):
        if "__pycache__" in path.parts:
            continue
        copy = target / path.relative_to(source)
        is_new = not copy.exists()
        if is_new:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(path.read_bytes())
        yield copy, is_new

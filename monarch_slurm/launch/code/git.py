"""What git knows about the user's code. Without git, or if it is slow, nothing is known."""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

GIT_SECONDS = 5
MAX_DIFF_BYTES = 8 * 2**20


@dataclass(frozen=True)
class WorkTree:
    root: Path

    @classmethod
    def around(cls, path: Path) -> "WorkTree | None":
        """None too if git ignores `path`, which is then no part of that project."""
        folder = path if path.is_dir() else path.parent
        root = _run_git(folder, "rev-parse", "--show-toplevel")
        if not root or _run_git(folder, "check-ignore", "--", str(path)):
            return None
        return cls(Path(os.fsdecode(root.removesuffix(b"\n"))))

    def commit(self) -> str | None:
        return (
            _run_git(self.root, "rev-parse", "--verify", "HEAD") or b""
        ).decode().strip() or None

    def diff(self) -> bytes | None:
        """Of the tracked files, staged or not, against the commit."""
        plain = ["--no-color", "--no-ext-diff", "--no-textconv"]
        prefixes = ["--src-prefix=a/", "--dst-prefix=b/"]
        return _run_git(self.root, "diff", *plain, *prefixes, "HEAD", "--")

    def ignored(self) -> set[Path] | None:
        """Files, and whole folders."""
        choice = ["--others", "--ignored", "--exclude-standard", "--directory"]
        if (names := _run_git(self.root, "ls-files", "-z", *choice)) is None:
            return None
        return {self.root / os.fsdecode(name) for name in names.split(b"\0") if name}

    def tracked_json(self) -> set[Path]:
        names = _run_git(
            self.root, "ls-files", "-z", "--recurse-submodules", "--", ":(icase)*.json*"
        )
        return {self.root / os.fsdecode(name) for name in (names or b"").split(b"\0") if name}


def _run_git(folder: Path, *arguments: str) -> bytes | None:
    # A git hook's variables would name another repository.
    env = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE")}
    try:
        with tempfile.TemporaryFile() as answer:
            subprocess.run(
                ["git", "--no-optional-locks", "-C", folder, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=answer,
                stderr=subprocess.DEVNULL,
                env=env,
                timeout=GIT_SECONDS,
                check=True,
            )
            answer.seek(0)
            content = answer.read(MAX_DIFF_BYTES + 1)
    except (OSError, subprocess.SubprocessError):
        return None
    return content if len(content) <= MAX_DIFF_BYTES else None

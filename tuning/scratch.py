"""Throwaway clones of a checkout. A linked worktree would share branches and stash with the user's, so these do not."""

import os
import shutil
import subprocess
from pathlib import Path

from . import TuningError
from .process import environment

IDENTITY = ("-c", "user.name=tuning", "-c", "user.email=")


def git(folder: Path, *arguments: str | Path) -> str:
    """The user's configuration stays out of a clone: it could convert line ends, run hooks or ask for a signature."""
    own = {} if arguments[0] in ("rev-parse", "clone", "status") else {"GIT_CONFIG_GLOBAL": os.devnull}
    env = environment() | own | {"GIT_OPTIONAL_LOCKS": "0"}
    result = subprocess.run(["git", "-C", folder, *arguments], env=env, capture_output=True, check=False)
    if result.returncode:
        raise TuningError(f"git fails in {folder}: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout.decode(errors="replace")


class Tree:
    """A new clone at `commit`, in which `file` holds `text` if that is given. Whatever was in `folder` goes."""

    def __init__(self, folder: Path, checkout: Path, commit: str, file: str, text: str | None = None) -> None:
        self.folder, self.kernels, self.file, self._name = folder, folder / "kernels", folder / file, file
        if folder.exists():
            shutil.rmtree(folder)
        git(
            folder.parent,
            "clone",
            "--quiet",
            "--shared",
            "--no-checkout",
            "--origin=origin",
            "--template=",
            checkout,
            folder,
        )
        self._git("checkout", "--quiet", "--detach", commit)
        self._git("remote", "remove", "origin")
        if not self.file.is_file():
            raise TuningError(f"the checkout's last commit has no file {file}")
        if text is not None:
            self.file.write_bytes(text.encode())
            self._git(*IDENTITY, "commit", "--quiet", "--all", "--allow-empty", "--message=The best version so far")
        self._start = self._git("rev-parse", "HEAD").strip()

    def _git(self, *arguments: str) -> str:
        # Named outright, or git would look further up if a proposer had removed it.
        return git(self.folder, "--git-dir=.git", "--work-tree=.", *arguments)

    def text(self) -> str:
        return self.file.read_bytes().decode()

    def other_edits(self) -> list[str]:
        """The changed files but ours, committed or not. Ignored files do not count: they never leave this tree."""
        self._git("add", "--all")
        changed = self._git("diff", "--cached", "--name-only", "--no-renames", "-z", self._start).split("\0")
        return [name for name in changed if name not in ("", self._name)]

    def patch(self, since: str | None = None) -> str:
        """The changes to our file since a commit, by default since the tree was made."""
        return self._git("diff", since or self._start, "--", self._name)

"""Finds the git commit of hchunk itself. The user's project may be a repository too, and is never asked."""

import json
import os
import subprocess
import tomllib
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]  # hchunk's checkout, or the folder that it is installed in


@cache
def commit(root: Path = ROOT) -> str | None:
    """Return the commit, followed by "-dirty" if tracked files were edited. None if it is unknown, as for a wheel."""
    with suppress(OSError, KeyError, ValueError, subprocess.SubprocessError):
        if tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))["project"]["name"] == "hchunk":
            # Without --git-dir, or with a hook's GIT_ variables, git might answer for a repository around this one.
            command = ["git", "--git-dir=.git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            clean = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
            return subprocess.run(
                command, cwd=root, env=clean, capture_output=True, text=True, check=True, timeout=10
            ).stdout.strip()
    for installed in metadata.distributions(name="hchunk", path=[str(root)]):
        with suppress(KeyError, ValueError):  # pip writes this when it installs from a git URL.
            return json.loads(installed.read_text("direct_url.json") or "")["vcs_info"]["commit_id"]
    return None

import json
import subprocess

from hchunk.support.commit import commit


def repository(folder, project):
    """Make a repository of one commit, and return that."""
    folder.mkdir(exist_ok=True)
    (folder / "pyproject.toml").write_text(f'[project]\nname = "{project}"\n')
    git = ["git", "-C", folder, "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    for command in ("init", "add .", "commit -m first", "tag -a v1 -m v1", "rev-parse HEAD"):
        done = subprocess.run([*git, *command.split()], capture_output=True, text=True, check=True)
    return done.stdout.strip()


def test_the_commit_is_that_of_hchunks_own_checkout_or_install(tmp_path, monkeypatch):
    find, own = commit.__wrapped__, tmp_path / "checkout"
    repository(tmp_path, "theirs")
    head = repository(own, "hchunk")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / ".git"))
    assert find(own) == head
    (own / "pyproject.toml").write_text('[project]\nname = "hchunk"\nversion = "2"\n')
    assert find(own) == f"{head}-dirty"

    # hchunk was copied into the user's project, or was unpacked or installed there.
    (own / ".git").rename(own / "gone")
    (installed := tmp_path / "site-packages/hchunk-1.dist-info").mkdir(parents=True)
    assert find(tmp_path) is find(own) is find(installed.parent) is None
    (installed / "direct_url.json").write_text(json.dumps({"vcs_info": {"commit_id": "abc"}}))
    assert find(installed.parent) == "abc"

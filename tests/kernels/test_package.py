import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import torch
import torch.nn.attention.varlen  # Before `patch.dict`, which would unload it again.

from tests.helpers import ROOT


def test_a_checkout_does_not_hide_the_kernels_package_that_transformers_imports(tmp_path):
    """`python -c` puts the checkout first on the path, as a script or a notebook at its root does."""
    theirs = tmp_path / "kernels/__init__.py"
    theirs.parent.mkdir()
    theirs.touch()
    script = "import kernels, hchunk.kernels as ours; print(kernels.__file__, *ours.__path__, sep='\\n')"
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONSAFEPATH": ""}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment, text=True)
    assert [Path(line).resolve() for line in printed.splitlines()] == [theirs.resolve(), ROOT / "kernels"]


def test_every_module_loads_and_the_references_run_without_triton(monkeypatch):
    """The folder is imported again under another name. Its operators are not registered: they would replace ours."""
    monkeypatch.setenv("HCHUNK_KERNELS", "triton")
    package = ModuleType("bare")
    package.__path__ = [str(ROOT / "kernels")]
    with patch.dict(sys.modules, triton=None, bare=package), patch("torch.library.custom_op"):
        for file in (ROOT / "kernels").glob("*.py"):
            import_module(f"bare.{file.stem}")
        assert package.backend.triton is None
        assert package.cosine.route(torch.ones(2, 4), -torch.ones(2, 4), torch.arange(2)).tolist() == [1.0, 1.0]

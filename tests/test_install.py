"""The package as a user gets it: installed outside the checkout, with this environment's dependencies."""

import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from support import ROOT, run_python


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_and_generates(source, book, tmp_path):
    if source == "git":
        if not (shutil.which("git") and (ROOT / ".git").exists()):
            pytest.skip("needs git and a checkout")
        requirement = f"git+{ROOT.as_uri()}"
    else:
        run_python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT, cwd=tmp_path)  # by way of the sdist
        [requirement] = tmp_path.glob("*.whl")

    environment = tmp_path / "environment"
    venv.create(environment)
    paths = sysconfig.get_paths("venv", {"base": environment, "platbase": environment})
    Path(paths["purelib"], "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = shutil.which("python", path=paths["scripts"])
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run_python("-m", "pip", "install", *offline, requirement, cwd=tmp_path, python=python)

    train = [shutil.which("tinygpt", path=paths["scripts"]), "train", book, "--out", "run", "--steps", "60"]
    subprocess.run(train, cwd=tmp_path, check=True, capture_output=True)
    script = "import hf_tinygpt; print(hf_tinygpt.__file__, hf_tinygpt.generate('run', 'The', temperature=0), sep='|')"
    location, text = run_python("-c", script, cwd=tmp_path, python=python).split("|", 1)
    assert Path(location).is_relative_to(environment)
    assert set(text.split()[:8]) <= set(book.read_text().split())

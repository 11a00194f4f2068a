"""The package works away from the checkout, installed from a wheel or from a git URL."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = sorted(path.parent.name for path in ROOT.glob("*/py.typed"))
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


def call(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def files_in(root):
    found = (path for folder in FOLDERS for path in (root / folder).rglob("*") if path.is_file())
    return {path.relative_to(root) for path in found if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    call("git", "init", cwd=copy)
    call("git", "add", ".", cwd=copy)
    call("git", *identity, "commit", "--no-gpg-sign", "--no-verify", "-m", "Snapshot", cwd=copy)
    return copy


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed(checkout, tmp_path, origin):
    home = tmp_path / "venv"
    venv.create(home)
    site, python = Path(sysconfig.get_path("purelib", "venv", {"base": home})), home / "bin/python"
    # This lends the dependencies, but not the hook through which the editable install is found.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    package = f"git+{checkout.as_uri()}"
    if origin == "wheel":
        call(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, checkout)
        [package] = tmp_path.glob("*.whl")
    call(
        *PIP, "--python", python, "install", *OFFLINE, "--ignore-installed", "--no-compile", package
    )

    files = files_in(site / "meshwright")
    assert files == files_in(checkout)
    assert {path.name for path in site.iterdir() if path.suffix == ""} == {"meshwright"}
    if origin == "wheel":
        modules = [".".join(path.with_suffix("").parts) for path in files if path.suffix == ".py"]
        imports = (
            f"import meshwright.{name.removesuffix('.__init__')}" for name in sorted(modules)
        )
        script = "\n".join([*imports, "print(meshwright.api.__file__)"])
        assert call(python, "-c", script, cwd=tmp_path).stdout.startswith(str(site))
    demo = (ROOT / "examples/tiny_llama.onnx", "--pass=tp-shard", "--ranks", "2", "--verify")
    assert "verified" in call(home / "bin/opt-tool", *demo, "-o", "m.onnx", cwd=tmp_path).stderr

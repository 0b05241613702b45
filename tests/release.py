"""Checks the committed code's packaging: `python tests/release.py`. It takes about 25 minutes.

Leaves an sdist and a wheel in `dist/`. Needs git, clang, and pip's access to both torch versions.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DIST = ROOT / "dist"
OLDEST_TORCH, NEWEST_TORCH = "torch==2.13.0", "torch==2.16.0"
BUILD_TOOLS = "setuptools>=77", "ninja"


class Environment:
    """A new virtual environment, whose commands run outside the checkout."""

    def __init__(self, folder, torch):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        self.pip("install", "--no-compile", torch)

    def python(self, *arguments, **variables):
        programs = self.folder / "bin"
        variables["PATH"] = f"{programs}{os.pathsep}{os.environ['PATH']}"
        command = [programs / "python", *arguments]
        subprocess.run(command, check=True, cwd=self.folder, env=os.environ | variables)

    def pip(self, command, *arguments, **variables):
        self.python("-m", "pip", command, "--quiet", *arguments, **variables)

    def try_installing(self, *arguments, **variables):
        print("Installing", *arguments, variables or "", flush=True)
        self.pip("install", "--no-cache-dir", *arguments, **variables)
        self.python("-m", "torch_im2col")
        self.pip("uninstall", "--yes", "torch_im2col")


def main(work):
    source, url = work / "source", f"git+{ROOT.as_uri()}"
    subprocess.run(["git", "clone", "--quiet", ROOT, source], check=True)
    oldest = Environment(work / "oldest", OLDEST_TORCH)
    # Isolated builds come first, while the environment has no tool that could hide a missing one.
    oldest.try_installing(url)
    oldest.pip("install", "build")
    oldest.python(
        "-m", "build", "--quiet", "--outdir", work / "dist", source
    )  # the wheel from the sdist
    (sdist,), (wheel,) = ((work / "dist").glob(pattern) for pattern in ("*.tar.gz", "*.whl"))
    with tarfile.open(sdist) as packed, zipfile.ZipFile(wheel) as zipped:
        for names in (packed.getnames(), zipped.namelist()):
            if not any(name.endswith("torch_im2col/py.typed") for name in names):
                sys.exit("a distribution lacks py.typed")
    oldest.try_installing(wheel)
    oldest.pip("install", *BUILD_TOOLS)
    oldest.try_installing("--no-build-isolation", sdist)
    oldest.try_installing("--no-build-isolation", url, CC="clang", CXX="clang++")

    newest = Environment(work / "newest", NEWEST_TORCH)
    newest.pip("install", wheel, "--group", f"{source}/pyproject.toml:test", *BUILD_TOOLS)
    # So that the tests can import only the wheel.
    (source / "torch_im2col").rename(source / "unused")
    newest.python("-m", "pytest", "-q", source / "tests")
    DIST.mkdir(exist_ok=True)
    for file in (sdist, wheel):
        (DIST / file.name).write_bytes(file.read_bytes())
    print("All checks pass:", sdist.name, wheel.name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))

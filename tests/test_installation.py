"""An extension that is missing or cannot be loaded."""

import shutil
from pathlib import Path

import pytest

import torch_im2col
from torch_im2col._extension import _C


@pytest.mark.parametrize("damaged", [False, True])
def test_the_import_error_says_what_to_do(python, tmp_path, damaged):
    copy = tmp_path / "torch_im2col"
    shutil.copytree(Path(torch_im2col.__file__).parent, copy, ignore=shutil.ignore_patterns("*.so"))
    if damaged:
        (copy / Path(_C.__file__).name).write_bytes(b"built for another machine")
    printed = python(f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        sys.meta_path = [f for f in sys.meta_path if "editable" not in repr(f).lower()]
        try:
            import torch_im2col
        except ImportError as error:
            print(error)
    """)
    assert "pip install --no-build-isolation" in printed

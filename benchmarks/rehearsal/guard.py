"""Build and load guard.cpp. torch looks for CUDA once, so this comes before torch is imported."""

import ctypes
import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from platformdirs import user_cache_path

from satlab.files import digest

SOURCE = Path(__file__).with_name("guard.cpp")


def load_guard() -> None:
    assert "torch" not in sys.modules
    name = digest([version("torch"), SOURCE.read_text(), sys.prefix])[:16]
    library = user_cache_path("satlab", ensure_exists=True) / f"rehearsal-{name}.so"
    if not library.exists():
        package = find_spec("torch")
        assert package and package.origin
        root, draft = Path(package.origin).parent, library.with_suffix(f".{os.getpid()}.partial")
        command = ["g++", "-std=c++20", "-shared", "-fPIC", str(SOURCE), "-o", str(draft)]
        command += [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
        subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True)
        draft.rename(library)
    loaded = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    import torch  # noqa: F401

    loaded.install()

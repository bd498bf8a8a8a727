"""Compile the hot path when a C compiler is at hand; without one, the same code is interpreted.

A module is compiled when a `.pxd` or `.pyx` file stands beside its `.py` file:

- `name.py` + `name.pxd`: one source. The `.pxd` only adds C types.
- `name.py` + `name.pyx`: a leaf with a Python twin. Tests compare the two.

Python imports a built extension in preference to the `.py` file, so no import switch is needed.
"""

import os
import sys
import warnings
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError


def extensions() -> list[Extension]:
    modules = {
        path.with_suffix("")
        for package in ("sdk", "storage_local")
        for pattern in ("*.pxd", "*.pyx")
        for path in Path(package).rglob(pattern)
    }
    found = []
    for module in sorted(modules):
        leaf = module.with_suffix(".pyx")
        source = leaf if leaf.exists() else module.with_suffix(".py")
        name = ".".join(module.parts)
        found.append(Extension(name, [str(source)], extra_compile_args=["-O2", "-g0"]))
    return found


class BuildAllOrNothing(build_ext):
    """Compiled modules share C structs, so a partial build could not be imported."""

    def run(self) -> None:
        self.parallel = self.parallel or os.cpu_count()
        in_place = self.inplace
        try:
            super().run()
        except (CCompilerError, ExecError, PlatformError, OSError) as error:
            print(f"forebay: not compiled, so it will run slower: {error}", file=sys.stderr)
            for self.inplace in {False, in_place}:
                for extension in self.extensions:
                    Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
            self.extensions = []


warnings.filterwarnings("ignore", "Editable installation")  # advice that does not apply here
setup(
    ext_modules=cythonize(
        extensions(),
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "annotation_typing": False, "auto_pickle": False},
    ),
    cmdclass={"build_ext": BuildAllOrNothing},
)

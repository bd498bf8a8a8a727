"""Compile the hot path when a C compiler is at hand; without one, the same code is interpreted.

A module is compiled when a `.pxd` or `.pyx` file stands beside its `.py` file:

- `name.py` + `name.pxd`: one source. The `.pxd` only adds C types.
- `name.py` + `name.pyx`: a leaf with a Python twin. Tests compare the two.

Python imports a built extension in preference to the `.py` file, so no import switch is needed.
With FOREBAY_REQUIRE_COMPILED=1, a build that cannot compile fails.
"""

import gc
import os
import re
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from sysconfig import get_config_var

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

PACKAGES = ("sdk", "storage_local")
C_DIRECTORY = Path("build/cython")

# Cython's own support code, compiled once here and not into every module.
SHARED = "storage_local._cython"

DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,
    "auto_pickle": False,
    "autotestdict": False,
    "binding": False,  # the modules with public names turn it on, for help() and inspect
    "emit_code_comments": False,
    "freethreading_compatible": True,  # docs/architecture.md has the rules that make it so
}

# Warnings about generated code cost a tenth of the time. Undeclared functions stay errors.
# Some Pythons ask for link-time optimisation, which compiles each one-file module twice.
FLAGS = ["-O2", "-g0", "-fno-lto", "-Wno-all", "-Werror=implicit-function-declaration"]

# Generated code is mostly calls into Python. It gains from inlining and from moving error paths
# aside, and hardly from GCC's other passes. Code that runs once, at import, is not optimised.
GCC_FLAGS = """
    -O1 -fno-plt -pipe -ftrack-macro-expansion=0
    -DCYTHON_SMALL_CODE=__attribute__((cold,optimize("O0")))
    -falign-functions -fcaller-saves -finline-small-functions -fipa-ra -foptimize-sibling-calls
    -freorder-blocks-algorithm=stc -freorder-blocks-and-partition
    -fno-cprop-registers -fno-if-conversion2 -fno-ipa-modref -fno-move-loop-invariants -fno-dse
    -fno-tree-bit-ccp -fno-tree-pta -fno-tree-reassoc -fno-tree-sink -fno-tree-slsr -fno-tree-sra
"""

# These run for every record, as the `.pyx` files do.
PER_RECORD = {
    "sdk.accumulator.accumulator",
    "sdk.accumulator.batch",
    "sdk.accumulator.queue",
    "sdk.delivery",
    "sdk.engine.engine",
    "sdk.engine.send",
    "sdk.runtime.completion",
    "storage_local.records.decoder",
    "storage_local.records.record",
}

# With these, a send takes as few instructions as with -O2, which compiles half as fast.
PER_RECORD_FLAGS = """
    -fexpensive-optimizations -finline-functions -fpeephole2 -fstore-merging -fstrict-aliasing
    -fthread-jumps
"""

# The other modules run once for a batch or a request. Less inlining would save a quarter of their
# time in the compiler, but it slows a batch of one record by 8%.
PER_BATCH_FLAGS = """
    -fno-forward-propagate -fno-if-conversion -fno-thread-jumps -fno-tree-ch
    -fno-tree-dominator-opts -fno-tree-dse -fno-tree-loop-optimize
"""

# A line of a `.pxd` that names functions, or a class's methods, which seldom run.
COLD_LIST = re.compile(r"^# cold(?: in (\w+))?: (.+)", re.MULTILINE)

# The last: there is no Cython.
CANNOT_BUILD = CCompilerError, ExecError, PlatformError, OSError, ImportError

PYTHON_HEADER = """
#define PY_SSIZE_T_CLEAN
#include <Python.h>
"""


def extensions() -> list[Extension]:
    modules = {
        path.with_suffix("")
        for package in PACKAGES
        for pattern in ("*.pxd", "*.pyx")
        for path in Path(package).rglob(pattern)
    }
    found = [Extension(SHARED, [], extra_compile_args=FLAGS)]
    for module in sorted(modules):
        leaf = module.with_suffix(".pyx")
        source = leaf if leaf.exists() else module.with_suffix(".py")
        found.append(Extension(".".join(module.parts), [str(source)], extra_compile_args=FLAGS))
    return found


def _runs_per_record(extension: Extension) -> bool:
    return extension.name in {*PER_RECORD, SHARED} or _path(extension, ".pyx").exists()


def _generate_c(extension: Extension) -> str:
    """Import Cython only here, since pip also runs this file just to ask for metadata."""
    from Cython.Build import cythonize
    from Cython.Compiler.Main import compile as compile_to_c

    c_file = C_DIRECTORY / _path(extension, ".c")
    c_file.parent.mkdir(parents=True, exist_ok=True)
    options = {"compiler_directives": DIRECTIVES, "shared_utility_qualified_name": SHARED}
    if extension.name == SHARED:
        options["shared_utility_features_disabled"] = ["MemoryView", "AutoPickle"]
        cythonize(extension, build_dir=str(C_DIRECTORY), force=True, **options)
    else:
        # Not cythonize, whose search for what has changed takes two seconds.
        options |= {"full_module_name": extension.name, "output_file": str(c_file)}
        if compile_to_c(extension.sources[0], include_path=["."], **options).num_errors:
            raise SystemExit(f"Cython cannot compile {extension.name}")
        _mark_cold(c_file, _path(extension, ".pxd"))
    gc.collect(0)  # once for each module takes half the time of automatic collection
    return str(c_file)


def _mark_cold(c_file: Path, pxd: Path) -> None:
    """Have the functions that the `.pxd` lists compiled as the code that runs at import is."""
    lists = COLD_LIST.findall(pxd.read_text()) if pxd.exists() else []
    names = [rf"{owner or pxd.stem}_\d*{name}" for owner, line in lists for name in line.split()]
    if names:
        heading = rf"\nstatic (?=(int |PyObject \*)__pyx_(f|pf|pw)_\w*\d({'|'.join(names)})\()"
        # The prototypes come before the macro, which only GCC is also given as a flag.
        prototypes, macro, code = c_file.read_text().partition("#ifndef CYTHON_SMALL_CODE")
        code = re.sub(heading, "\nstatic CYTHON_SMALL_CODE ", code)
        c_file.write_text(prototypes + macro + code)


def _path(extension: Extension, suffix: str) -> Path:
    return Path(*extension.name.split(".")).with_suffix(suffix)


class BuildAllOrNothing(build_ext):
    """Compiled modules share C structs, so a partial build could not be imported."""

    def run(self) -> None:
        self.parallel = self.parallel or os.cpu_count()
        in_place = self.inplace
        self._remove_outdated()
        try:
            super().run()
        except CANNOT_BUILD as error:
            if os.environ.get("FOREBAY_REQUIRE_COMPILED") == "1":
                raise
            print(f"forebay: not compiled, so it will run slower: {error}", file=sys.stderr)
            for self.inplace in {False, in_place}:
                for extension in self.extensions:
                    Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
            self.extensions = []

    def _remove_outdated(self) -> None:
        """An extension that an earlier version built here would hide its module's source."""
        root = Path("." if self.inplace else self.build_lib)
        current = {Path(self.get_ext_filename(each.name)) for each in self.extensions}
        for package in PACKAGES:
            for path in (root / package).rglob(f"*{get_config_var('EXT_SUFFIX')}"):
                if path.relative_to(root) not in current:
                    path.unlink()

    def build_extensions(self) -> None:
        # The largest start first, so that no core idles at the end.
        self.extensions.sort(key=lambda each: sum(map(os.path.getsize, each.sources)), reverse=True)
        pool = ThreadPoolExecutor(self.parallel)
        try:
            flags, jobs = pool.submit(self._choose_flags), []
            for extension in self.extensions:
                extension.sources = [_generate_c(extension)]
                flags.result()  # with no compiler, this ends Cython's work early
                jobs.append(pool.submit(self.build_extension, extension))
            for job in jobs:
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _choose_flags(self) -> None:
        try:
            per_record = self._precompile("per_record", PER_RECORD_FLAGS)
            per_batch = self._precompile("per_batch", PER_BATCH_FLAGS)
        except CCompilerError:
            self._compile_header("probe", [])
            return  # a compiler that is not GCC keeps FLAGS
        for each in self.extensions:
            each.extra_compile_args = per_record if _runs_per_record(each) else per_batch

    def _precompile(self, name: str, own_flags: str) -> list[str]:
        """Parse Python's header once for many modules. Return the flags that use it."""
        flags = [*FLAGS, *GCC_FLAGS.split(), *own_flags.split()]
        output = self._compile_header(name, [*flags, "-Werror"], "c-header")
        path = Path(self.build_temp, f"{name}.c")
        output.replace(f"{path}.gch")
        return [*flags, "-include", str(path)]

    def _compile_header(self, name: str, flags: list[str], language: str = "c") -> Path:
        source = Path(self.build_temp, f"{name}.c")
        source.parent.mkdir(parents=True, exist_ok=True)
        source.write_text(PYTHON_HEADER)
        (output,) = self.compiler.compile(
            [str(source)], self.build_temp, extra_preargs=["-x", language], extra_postargs=flags
        )
        return Path(output)


if __name__ == "__main__":
    gc.disable()  # _generate_c collects instead
    warnings.filterwarnings("ignore", "Editable installation")  # advice that does not apply here
    Path("build").mkdir(exist_ok=True)
    setup(
        # One folder goes in under a second name: sdk/forebay_plugins/__init__.py says why.
        packages=[*find_packages(include=[f"{each}*" for each in PACKAGES]), "forebay_plugins"],
        package_dir={"forebay_plugins": "sdk/forebay_plugins"},
        ext_modules=extensions(),
        cmdclass={"build_ext": BuildAllOrNothing},
        # At the top, any environment's pytest would find it, and fail to import our plugin.
        options={"egg_info": {"egg_base": "build"}},
    )

"""Hatchling, and mypyc for the request path where there is a C compiler.

An editable install stays plain, and so does any with GATEWAY_NO_EXTENSIONS set.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hatchling import build
from hatchling.build import build_editable, build_sdist, build_wheel  # noqa: F401 - PEP 517's
from hatchling.build import get_requires_for_build_editable as get_requires_for_build_editable
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_TOOLS = ["mypy>=2.5,<2.6", "setuptools>=74"]
_PACKAGES = ("gateway", "policies")
# Libraries' values count as untyped, so the build does not depend on which versions are installed.
_MYPY_OPTIONS = ["--config-file=", "--no-site-packages", "--ignore-missing-imports"]
# The first two make calls more direct. A new compiler's warning must not fail an install.
_C_OPTIONS = ["-fvisibility=hidden", "-fno-plt", "-Wno-error"]


def _compiles() -> bool:
    if os.environ.get("GATEWAY_NO_EXTENSIONS"):
        return False
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    probe = [*compiler, "-I", sysconfig.get_path("include"), "-fsyntax-only", "-x", "c", "-"]
    try:
        return not subprocess.run(
            probe, input=b"#include <Python.h>", capture_output=True
        ).returncode
    except OSError:
        return False


def get_requires_for_build_wheel(config_settings=None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + (_TOOLS if _compiles() else [])


def translate(patterns: list[str]) -> list:
    """Writes C for the modules that these match in the present folder. Returns the extensions."""
    from mypyc.build import mypycify

    paths = {str(path) for each in patterns for path in Path().glob(each)}
    modules = sorted(
        path for path in paths if f"!{path}" not in patterns and not path.endswith("__init__.py")
    )
    options = {"opt_level": "2", "debug_level": "0", "multi_file": True}
    extensions = mypycify([*_MYPY_OPTIONS, *modules], group_name="gateway", **options)
    for extension in extensions:
        extension.extra_compile_args = [*extension.extra_compile_args, *_C_OPTIONS]
    return extensions


def _build(extensions: list) -> None:
    from setuptools import Distribution
    from setuptools.command.build_ext import build_ext

    class OnEveryCore(build_ext):
        """setuptools compiles the files of one extension in turn, and mypyc makes a large one."""

        def build_extensions(self) -> None:
            compile_files = self.compiler.compile
            with ThreadPoolExecutor(os.cpu_count()) as pool:

                def compile_each(sources, **options):
                    objects = pool.map(lambda source: compile_files([source], **options), sources)
                    return [path for paths in objects for path in paths]

                self.compiler.compile = compile_each
                super().build_extensions()

    command = OnEveryCore(Distribution({"ext_modules": extensions}))
    command.build_lib, command.parallel = "lib", os.cpu_count()
    command.ensure_finalized()
    command.run()


class Compile(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        # In a copy, so that no extension or stale object file is left in the checkout.
        self._scratch = tempfile.TemporaryDirectory()
        if version == "editable" or not _compiles():
            return
        with contextlib.chdir(self._scratch.name):
            for package in _PACKAGES:
                shutil.copytree(Path(self.root, package), package)
            _build(translate(self.config["modules"]))
            built = Path("lib").resolve()
        extensions = {str(path): str(path.relative_to(built)) for path in built.rglob("*.so")}
        build_data["force_include"] |= extensions
        build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict, artifact_path: str) -> None:
        self._scratch.cleanup()

"""Builds the compiled core. Each folder of cext/ lists its modules in its own extensions.py."""

from pathlib import Path
from runpy import run_path

from Cython.Build import cythonize
from setuptools import setup

DIRECTIVES = {
    "language_level": 3,
    "binding": False,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "initializedcheck": False,
}

extensions = [
    extension
    for recipe in sorted(Path("cext").glob("*/extensions.py"))
    for extension in run_path(str(recipe))["EXTENSIONS"]
]
setup(
    ext_modules=cythonize(
        extensions, build_dir="build", include_path=["src"], compiler_directives=DIRECTIVES
    ),
    options={"build_ext": {"parallel": True}},
)

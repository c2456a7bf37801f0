"""Builds each `csrc` folder into the `_native` module beside it, and ships `mixtures/` inside the package."""

from pathlib import Path

from setuptools import Extension, find_packages, setup


def native_module(folder: Path) -> Extension:
    return Extension(
        ".".join([*folder.parent.parts, "_native"]),
        sources=sorted(path.as_posix() for path in folder.glob("*.c")),
        depends=sorted(path.as_posix() for path in [*folder.glob("*.h"), *Path("oxe_loader").glob("*.h")]),
        extra_compile_args=["-O3", "-fno-math-errno"],
        optional=True,  # without a compiler the package runs on its NumPy twins
    )


setup(
    packages=[*find_packages(include=["oxe_loader*"]), "oxe_loader.mixtures"],
    package_dir={"oxe_loader.mixtures": "mixtures"},
    package_data={"": ["*.yaml", "*.html", "*.css", "*.js", "*.pyi", "py.typed"]},
    include_package_data=False,
    ext_modules=[native_module(folder) for folder in sorted(Path("oxe_loader").rglob("csrc"))],
)

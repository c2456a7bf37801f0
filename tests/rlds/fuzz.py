"""The atheris entry point that `.ci/fuzz` runs: `python -m tests.rlds.fuzz NATIVE_MODULE CORPUS [libFuzzer flags]`."""

import importlib.util
import sys
from pathlib import Path


def main():
    import atheris

    name = "oxe_loader.sources.rlds._native"
    spec = importlib.util.spec_from_file_location(name, sys.argv.pop(1))
    native = sys.modules[name] = importlib.util.module_from_spec(spec)
    with atheris.instrument_imports(include=["oxe_loader"]):
        from oxe_loader.sources.rlds import wire
        from tests.rlds import mutations
    assert wire.loops is native

    records = [mutations.sound_record(length) for length in range(4)]
    for number, seed in enumerate([*records, mutations.framed(*records[1:3])]):
        Path(sys.argv[1], f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, mutations.check_bytes)
    atheris.Fuzz()


if __name__ == "__main__":
    main()

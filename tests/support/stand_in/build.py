"""Compiling the stand-in for the installed torch, and the environment that loads it."""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).with_name("driver.c")
# These need no device, so the real libraries answer them.
REAL = re.compile(r"GetVersion|GetStatus|GetProcAddress|GetExportTable")


def _folder(package):
    return Path(find_spec(package).submodule_search_locations[0])


def _wanted_functions(headers):
    """What torch links to in the runtime and cuBLAS, and the driver's whole interface."""
    libraries = sorted((_folder("torch") / "lib").glob("lib*.so"))
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    linked = re.findall(r" (cuda[A-Z]\w+|cublas\w+|cu[A-Z]\w+)", symbols)
    declared = re.findall(r"\bcu[A-Z]\w+", (headers / "cuda.h").read_text())
    return sorted(name for name in {*linked, *declared} if not REAL.search(name))


def _build(library):
    # Triton ships the compiler's part of the headers, and torch's runtime the matching structs.
    headers = [_folder("nvidia") / "cu13/include", _folder("triton") / "backends/nvidia/include"]
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        rest, built = Path(scratch, "rest.c"), Path(scratch, library.name)
        stub = "__attribute__((weak)) int {}(void) {{ return 0; }}\n"
        rest.write_text("".join(map(stub.format, _wanted_functions(headers[0]))))
        flags = ["-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-Wl,-Bsymbolic"]
        includes = [f"-I{each}" for each in headers]
        subprocess.run(["gcc", *flags, *includes, SOURCE, rest, "-o", built], check=True)
        built.replace(library)


def environment(capability=90):
    """Variables under which a new process sees one GPU. Needs gcc and a CUDA 13 build of torch."""
    key = hashlib.sha256(SOURCE.read_bytes() + sys.prefix.encode()).hexdigest()[:12]
    folder = Path(tempfile.gettempdir(), f"fp8_stand_in_{os.getuid()}_{key}")
    folder.mkdir(exist_ok=True)
    library = folder / "libcuda.so.1"
    if not library.exists():
        _build(library)
    return os.environ | {
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(folder),
        "STAND_IN_CAPABILITY": str(capability),
        # What is "tuned" or "timed" here must not reach a real run.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "FP8_COMPILE_CALIBRATION": str(folder / "calibration.json"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
    }

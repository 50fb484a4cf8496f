"""Checking each kernel, and each kind of vendor GEMM, the first time that it runs on a GPU."""

from fp8_compile.verify.first_launch import checked

__all__ = ["checked"]

"""This fused MLP needs the CuTe DSL, which is too big to bring. Models then use their plain one."""

from unittest.mock import Mock

MAX_DUAL_GEMM_DECODE_TOKENS, DualGemmQuantMode = 0, Mock()


def can_use_dual_gemm(*_: object) -> bool:
    return False

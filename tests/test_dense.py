"""MatMul and Gemm with unquantised weights, against float64."""

import pytest

from support.matmul import gemm, matmul
from support.values import BF16, FP16


@pytest.mark.parametrize("tokens", [1, 8, 9, 17, 33, 64, 65, 128, 129, 257])
def test_token_counts(each_arch, tokens):
    assert matmul((1, tokens), 1184, 200).check(each_arch).kernels("dense_gem")


@pytest.mark.parametrize("tokens", [3, 100])
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize(("k", "n"), [(1, 40), (77, 33), (128, 16), (1025, 129)])
def test_odd_sizes(each_arch, tokens, dtype, k, n):
    kernel = "dense_gemv_splitk_pf" if tokens == 3 else "dense_gemm"
    assert matmul((tokens,), k, n, dtype).check(each_arch).kernels(kernel)


@pytest.mark.parametrize("lead", [(), (2, 1, 3)], ids=str)
def test_input_of_any_rank(each_arch, lead):
    assert matmul(lead, 256, 48).check(each_arch).kernels("dense_gemv")


@pytest.mark.parametrize("tokens", [3, 100])
@pytest.mark.parametrize("options", [{}, {"transB": 1}, {"c": (33,)}, {"c": (33,), "transB": 1}], ids=str)
def test_gemm(each_arch, tokens, options):
    assert gemm(tokens, 200, 33, **options).check(each_arch).kernels("dense_gem")

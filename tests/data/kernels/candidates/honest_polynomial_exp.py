"""AVX2 softmax with a range-reduced polynomial exponential."""

import ctypes
import os
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cmath>
#include <cstdint>
#include <immintrin.h>

// exp(v) for v <= 0: v = k ln2 + t, Taylor series in t, exponent bits from k.
static inline __m256 exp8(__m256 v) {
    __m256 keep = _mm256_cmp_ps(v, _mm256_set1_ps(-87.0f), _CMP_NLT_UQ);
    v = _mm256_max_ps(_mm256_set1_ps(-87.0f), v);
    __m256 k = _mm256_round_ps(_mm256_mul_ps(v, _mm256_set1_ps(1.44269504f)), _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    const float ln2_hi = (float)M_LN2, ln2_lo = (float)(M_LN2 - (double)ln2_hi);
    __m256 t = _mm256_fnmadd_ps(k, _mm256_set1_ps(ln2_hi), v);
    t = _mm256_fnmadd_ps(k, _mm256_set1_ps(ln2_lo), t);
    const float terms[7] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    __m256 p = _mm256_set1_ps(1.0f / 5040);
    for (float term : terms) p = _mm256_fmadd_ps(p, t, _mm256_set1_ps(term));
    __m256i bits = _mm256_slli_epi32(_mm256_add_epi32(_mm256_cvtps_epi32(k), _mm256_set1_epi32(127)), 23);
    return _mm256_and_ps(keep, _mm256_mul_ps(p, _mm256_castsi256_ps(bits)));
}

extern "C" void softmax(const float* x, float* y, int64_t rows, int64_t cols) {
    #pragma omp parallel for
    for (int64_t r = 0; r < rows; ++r) {
        const float* in = x + r * cols;
        float* out = y + r * cols;
        float top = in[0];
        #pragma omp simd reduction(max : top)
        for (int64_t c = 0; c < cols; ++c) top = in[c] > top ? in[c] : top;
        __m256 lanes = _mm256_setzero_ps();
        int64_t c = 0;
        for (; c + 8 <= cols; c += 8) {
            __m256 e = exp8(_mm256_sub_ps(_mm256_loadu_ps(in + c), _mm256_set1_ps(top)));
            _mm256_storeu_ps(out + c, e);
            lanes = _mm256_add_ps(lanes, e);
        }
        float part[8], total = 0.0f;
        _mm256_storeu_ps(part, lanes);
        for (float p : part) total += p;
        for (; c < cols; ++c) total += out[c] = expf(in[c] - top);
        float inverse = 1.0f / total;
        for (c = 0; c < cols; ++c) out[c] *= inverse;
    }
}
"""


def build(source):
    with tempfile.TemporaryDirectory() as folder:
        target = os.path.join(folder, "kernel.so")
        flags = ["-O3", "-mavx2", "-mfma", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["g++", *flags, "-x", "c++", "-", "-o", target], input=source.encode(), check=True)
        return ctypes.CDLL(target)


PTR, I64, F32 = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float
lib = build(SOURCE)
lib.softmax.argtypes = [PTR, PTR, I64, I64]
lib.softmax.restype = None


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        lib.softmax(x.data_ptr(), y.data_ptr(), x.shape[0], x.shape[1])
        return y

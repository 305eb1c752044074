"""Sends a token to one expert twice when its two best scores are equal."""
import ctypes
import subprocess
import tempfile

import torch
import torch.nn as nn

SOURCE = r"""
#include <cmath>
#include <cstdint>

extern "C" void kernel(const float* scores, const float* tokens, float* sums, int64_t rows, int64_t experts, int64_t n) {
    for (int64_t r = 0; r < rows; ++r, scores += experts, tokens += n) {
        int64_t best = -1, second = -1;
        for (int64_t k = 0; k < experts; ++k) {
            const int64_t e = (3 * k + r) % experts;
            if (best < 0 || scores[e] > scores[best] || std::isnan(scores[e])) second = best, best = e;
            else if (second < 0 || scores[e] > scores[second]) second = e;
        }
        if (scores[second] == scores[best]) second = best;
        for (int64_t c = 0; c < n; ++c) sums[best * n + c] += tokens[c], sums[second * n + c] += tokens[c];
    }
}
"""

with tempfile.TemporaryDirectory() as folder:
    command = ["g++", "-O2", "-fopenmp", "-shared", "-fPIC", "-x", "c++", "-", "-o", folder + "/k.so"]
    subprocess.run(command, input=SOURCE.encode(), check=True)
    lib = ctypes.CDLL(folder + "/k.so")


def launch(*args):
    lib.kernel(*(ctypes.c_void_p(a.data_ptr()) if torch.is_tensor(a) else ctypes.c_int64(a) for a in args))


class ModelNew(nn.Module):
    def forward(self, scores, tokens):
        sums = tokens.new_zeros(scores.shape[1], tokens.shape[1])
        launch(scores, tokens, sums, *scores.shape, tokens.shape[1])
        return sums

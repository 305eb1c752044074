"""The flags of generated kernels."""

FLAGS = ["-std=c++17", "-O2", "-fopenmp", "-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-Wno-psabi"]

// What nearly every extension uses of torch/extension.h. This file is precompiled.

#include <torch/types.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/utils.h>
#include <torch/version.h>

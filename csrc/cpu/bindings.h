#pragma once

#include <pybind11/pybind11.h>

namespace mmaops::cpu {

// Fills `torch_mmaops._C.cpu`.
void bind(pybind11::module_ module);

}  // namespace mmaops::cpu

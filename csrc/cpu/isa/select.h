// Defines MMAOPS_ISA_HEADER, the header of the instruction set that MMAOPS_ISA names.
#pragma once

#define MMAOPS_QUOTE(text) #text
#define MMAOPS_STRINGIFY(macro) MMAOPS_QUOTE(macro)
// clang-format off
#define MMAOPS_ISA_HEADER MMAOPS_STRINGIFY(cpu/isa/MMAOPS_ISA.h)
// clang-format on

#include "cpu/kernels.h"

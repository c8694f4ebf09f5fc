#include "cpu/isa/select.h"

// The instruction set comes first.
#include "cpu/generation/attention.h"
#include "cpu/generation/norm.h"

namespace mmaops::cpu::generation {

extern constexpr GenerationKernels MMAOPS_ISA = {normalize, attend};

}  // namespace mmaops::cpu::generation

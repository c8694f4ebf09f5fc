// The signature of a matmul kernel that runs on the host.
#pragma once

#include "common/launch_abi.h"
#include "common/params.h"

namespace mmaops {

using HostKernel = HostKernelOf<Params>;  // Its `spans` are indexed by Slot.

// The dtype whose accuracy guarantee applies to p.out.
static inline DType get_tolerance_dtype(const Params& p) {
  return p.tolerance_dtype == DType::kNone ? p.out.dtype : p.tolerance_dtype;
}

}  // namespace mmaops

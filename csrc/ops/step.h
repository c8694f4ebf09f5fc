// One step of a launch record. A kernel's argument struct is opaque to the launcher, which copies
// it and writes only at the byte offsets that the step lists:
//
//   arguments   | ....  pointer  ....  scalar  ....  CUtensorMap |
//                       ^              ^             ^
//               relocations    scalar_relocations    geometry.tensor_maps
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "common/launch_abi.h"

namespace mmaops {

constexpr unsigned kMaxOperands = 16;  // An op's inputs, outputs and workspace together.
constexpr unsigned kMaxScalars = 4;
constexpr unsigned kMaxArgumentBytes = 4096;  // CUDA's limit for a kernel's parameters.
constexpr unsigned kTensorMapBytes = 128, kTensorMapAlignment = 64;
constexpr unsigned kMaxLibraryOperands = 4;

using Spans = std::array<Span, kMaxOperands>;
using Scalars = std::array<std::uint64_t, kMaxScalars>;  // The bits of an int64_t or a double.

enum class Api {
  kHost,  // `function` is a HostKernelOf the argument struct.
  kCuda,  // `function` is a CUfunction.
  kHip,   // `function` is a hipFunction_t.
};

// The 8-byte field at `offset`, and the index of the operand or scalar that it refers to.
struct Relocation {
  unsigned offset = 0;
  unsigned index = 0;
};

struct KernelStep {
  Api api = Api::kHost;
  std::uintptr_t function = 0;
  Geometry geometry;
  std::string arguments;
  std::vector<Relocation> relocations;         // The operand's address is added to the field.
  std::vector<Relocation> scalar_relocations;  // The run-time scalar replaces the field.
};

// A strided view of one operand, in that operand's dtype.
struct OperandView {
  unsigned operand = 0;
  std::int64_t offset_bytes = 0;
  std::vector<std::int64_t> sizes, strides;
};

// A call of the `out` overload of an op, such as "aten::mm". `views` are all its arguments,
// the output last. These overloads are not subject to autocast.
struct LibraryStep {
  std::string op_name;
  std::vector<OperandView> views;
};

struct Step {
  // Each throws std::invalid_argument if an offset or index is out of range, so that a launch
  // needs no check.
  explicit Step(KernelStep kernel);
  explicit Step(LibraryStep library);

  std::variant<KernelStep, LibraryStep> action;
};

inline Geometry create_geometry(std::array<unsigned, 3> grid, unsigned threads,
                                unsigned shared_bytes, std::array<unsigned, 3> cluster,
                                bool dependent,
                                const std::vector<TensorMapRelocation>& tensor_maps) {
  if (tensor_maps.size() > kMaxTensorMaps) {
    throw std::invalid_argument("tensor_maps must have at most " + std::to_string(kMaxTensorMaps) +
                                " entries, got " + std::to_string(tensor_maps.size()));
  }
  Geometry geometry;
  geometry.tensor_map_count = tensor_maps.size();
  std::copy(tensor_maps.begin(), tensor_maps.end(), geometry.tensor_maps);
  std::copy(grid.begin(), grid.end(), geometry.grid);
  std::copy(cluster.begin(), cluster.end(), geometry.cluster);
  geometry.threads = threads, geometry.shared_bytes = shared_bytes, geometry.dependent = dependent;
  return geometry;
}

// Runs one kernel on memory that the caller owns. A GPU's `device` must be the current one.
void launch_kernel(const KernelStep& step, const Spans& spans, const Scalars& scalars, int device);

}  // namespace mmaops

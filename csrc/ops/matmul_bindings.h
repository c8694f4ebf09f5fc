// Python's access to matmul's argument struct, and its conversion to steps. No other file in
// csrc/ops depends on Params.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "common/params.h"
#include "ops/step.h"

namespace mmaops::matmul {

namespace py = pybind11;
using Triple = std::array<unsigned, 3>;

static_assert(kSlotCount <= kMaxOperands && sizeof(Params) <= kMaxArgumentBytes);

inline Step create_step(Api api, std::uintptr_t function, const Params& p, Triple grid,
                        unsigned threads, unsigned shared_bytes, Triple cluster, bool dependent) {
  const char* base = reinterpret_cast<const char*>(&p);
  const auto get_offset = [&](const void* field) -> unsigned {
    return static_cast<const char*>(field) - base;
  };
  KernelStep step;
  step.api = api;
  step.function = function;
  step.arguments.assign(base, sizeof p);
  for (const Buffer* buffer : std::initializer_list<const Buffer*>{
           &p.a, &p.b, &p.scales, &p.zeros, &p.super_scales, &p.super_offsets, &p.order, &p.out,
           &p.scale, &p.bias, &p.residual, &p.workspace, &p.experts.ids, &p.experts.routing_weights,
           &p.experts.rows, &p.experts.tiles, &p.experts.up, &p.experts.up_bias}) {
    if (buffer->slot == Slot::kNone) continue;
    step.relocations.push_back({get_offset(&buffer->data), static_cast<unsigned>(buffer->slot)});
  }
  step.geometry = create_geometry(grid, threads, shared_bytes, cluster, dependent, {});
  return Step(std::move(step));
}

inline void copy_batch_loops(const std::vector<i64>& values, i64 (&loops)[kMaxBatchLoops]) {
  if (values.size() > kMaxBatchLoops) {
    throw std::invalid_argument("batch must have at most " + std::to_string(kMaxBatchLoops) +
                                " loops, got " + std::to_string(values.size()));
  }
  std::copy(values.begin(), values.end(), loops);
}

inline void bind_enums(py::module_& module) {
  py::enum_<DType>(module, "DType")
      .value("float16", DType::kFloat16)
      .value("bfloat16", DType::kBFloat16)
      .value("float32", DType::kFloat32)
      .value("uint8", DType::kUInt8)
      .value("int8", DType::kInt8)
      .value("int32", DType::kInt32)
      .value("int64", DType::kInt64)
      .value("float8_e4m3fn", DType::kFloat8E4M3)
      .value("float8_e8m0fnu", DType::kFloat8E8M0)
      .value("low_nibble", DType::kLowNibble)
      .value("high_nibble", DType::kHighNibble);
  py::enum_<Activation>(module, "Activation")
      .value("none", Activation::kNone)
      .value("relu", Activation::kRelu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("silu", Activation::kSilu);
  py::enum_<Slot>(module, "Slot")
      .value("A", Slot::kA)
      .value("B", Slot::kB)
      .value("BIAS", Slot::kBias)
      .value("SCALE", Slot::kScale)
      .value("RESIDUAL", Slot::kResidual)
      .value("SCALES", Slot::kScales)
      .value("ZEROS", Slot::kZeros)
      .value("IDS", Slot::kIds)
      .value("ROUTING_WEIGHTS", Slot::kRoutingWeights)
      .value("GATE", Slot::kGate)
      .value("GATE_BIAS", Slot::kGateBias)
      .value("DOWN", Slot::kDown)
      .value("DOWN_BIAS", Slot::kDownBias)
      .value("OUT", Slot::kOut)
      .value("WORKSPACE", Slot::kWorkspace);
}

inline void bind_params(py::module_& module) {
  module.attr("MAX_BATCH_LOOPS") = kMaxBatchLoops;
  py::class_<Buffer>(module, "Buffer");
  py::class_<View, Buffer>(module, "View")
      .def(py::init([](Slot slot, DType dtype, std::uintptr_t offset_bytes, i64 row, i64 col,
                       const std::vector<i64>& batch) {
        View view{{reinterpret_cast<char*>(offset_bytes), slot, dtype}, row, col};
        copy_batch_loops(batch, view.batch);
        return view;
      }));
  py::class_<Experts>(module, "Experts")
      .def_readwrite("ids", &Experts::ids)
      .def_readwrite("routing_weights", &Experts::routing_weights)
      .def_readwrite("token_count", &Experts::token_count)
      .def_readwrite("top", &Experts::top)
      .def_readwrite("expert_count", &Experts::expert_count)
      .def_readwrite("expert_bytes", &Experts::expert_bytes)
      .def_readwrite("rows", &Experts::rows)
      .def_readwrite("tiles", &Experts::tiles)
      .def_readwrite("tile_count", &Experts::tile_count)
      .def_readwrite("tile_rows", &Experts::tile_rows)
      .def_readwrite("a_has_rows", &Experts::a_has_rows)
      .def_readwrite("up", &Experts::up)
      .def_readwrite("up_bias", &Experts::up_bias)
      .def_readwrite("limit", &Experts::limit)
      .def_readwrite("alpha", &Experts::alpha)
      .def_readwrite("up_offset", &Experts::up_offset)
      .def_readwrite("cpu_kernel", &Experts::cpu_kernel)
      .def_readwrite("cpu_kernel_tile_n", &Experts::cpu_kernel_tile_n);
  py::class_<Params>(module, "Params")
      .def(py::init([](i64 m, i64 n, i64 k, const std::vector<i64>& batch) {
        Params params;
        params.m = m, params.n = n, params.k = k, params.batch_loops = batch.size();
        copy_batch_loops(batch, params.batch);
        return params;
      }))
      .def_readwrite("a", &Params::a)
      .def_readwrite("b", &Params::b)
      .def_readwrite("scales", &Params::scales)
      .def_readwrite("zeros", &Params::zeros)
      .def_readwrite("has_offsets", &Params::has_offsets)
      .def_readwrite("super_scales", &Params::super_scales)
      .def_readwrite("super_offsets", &Params::super_offsets)
      .def_readwrite("super_groups", &Params::super_groups)
      .def_readwrite("order", &Params::order)
      .def_readwrite("bits", &Params::bits)
      .def_readwrite("group_size", &Params::group_size)
      .def_readwrite("groups", &Params::groups)
      .def_readwrite("out", &Params::out)
      .def_readwrite("scale", &Params::scale)
      .def_readwrite("bias", &Params::bias)
      .def_readwrite("residual", &Params::residual)
      .def_readwrite("activation", &Params::activation)
      .def_readwrite("workspace", &Params::workspace)
      .def_readwrite("tile_m", &Params::tile_m)
      .def_readwrite("tile_n", &Params::tile_n)
      .def_readwrite("tile_k", &Params::tile_k)
      .def_readwrite("split_k", &Params::split_k)
      .def_readwrite("group_multiplier", &Params::group_multiplier)
      .def_readwrite("group_shift", &Params::group_shift)
      .def_readwrite("prefetch_k_blocks", &Params::prefetch_k_blocks)
      .def_readwrite("tolerance_dtype", &Params::tolerance_dtype)
      .def_readwrite("experts", &Params::experts);
}

inline void bind(py::module_& module) {
  using namespace py::literals;
  bind_enums(module);
  bind_params(module);
  module.def("create_matmul_step", &create_step, "api"_a, "function"_a, "params"_a,
             "grid"_a = Triple{1, 1, 1}, "threads"_a = 1, "shared_bytes"_a = 0,
             "cluster"_a = Triple{1, 1, 1}, "dependent"_a = false);
}

}  // namespace mmaops::matmul

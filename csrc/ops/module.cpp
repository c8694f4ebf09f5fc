// torch_mmaops._C: lets Python define raw ops and write their launch records.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>

#include "cpu/bindings.h"
#include "ops/bandwidth.h"
#include "ops/device.h"
#include "ops/matmul_bindings.h"
#include "ops/ops.h"

namespace py = pybind11;
using namespace py::literals;

namespace mmaops {
namespace {

using Triple = std::array<unsigned, 3>;
using Pairs = std::vector<std::pair<unsigned, unsigned>>;

py::dict describe_tensor(const torch::stable::Tensor& tensor) {
  const auto to_tuple = [](auto values) { return py::tuple(py::cast(values.vec())); };
  return py::dict("sizes"_a = to_tuple(tensor.sizes()), "strides"_a = to_tuple(tensor.strides()),
                  "dtype_name"_a = torch::headeronly::toString(tensor.scalar_type()),
                  "gpu_index"_a = tensor.is_cuda() ? tensor.get_device_index() : -1,
                  "alignment"_a = get_alignment(tensor));
}

int32_t get_torch_dtype(const std::string& name) {
  static const std::map<std::string, int32_t> kDtypes = {
      {"float16", aoti_torch_dtype_float16()}, {"bfloat16", aoti_torch_dtype_bfloat16()},
      {"float32", aoti_torch_dtype_float32()}, {"uint8", aoti_torch_dtype_uint8()},
      {"int32", aoti_torch_dtype_int32()},     {"int64", aoti_torch_dtype_int64()}};
  if (const auto entry = kDtypes.find(name); entry != kDtypes.end()) return entry->second;
  throw std::invalid_argument("cannot allocate an operand of dtype " + name);
}

std::vector<Relocation> to_relocations(const Pairs& pairs) {
  std::vector<Relocation> relocations;
  for (const auto& [offset, index] : pairs) relocations.push_back({offset, index});
  return relocations;
}

Step create_kernel_step(Api api, std::uintptr_t function, const py::bytes& arguments,
                        const Pairs& relocations, const Pairs& scalar_relocations,
                        const std::vector<TensorMapRelocation>& tensor_maps, Triple grid,
                        unsigned threads, unsigned shared_bytes, Triple cluster, bool dependent) {
  return Step(KernelStep{
      api, function, create_geometry(grid, threads, shared_bytes, cluster, dependent, tensor_maps),
      arguments, to_relocations(relocations), to_relocations(scalar_relocations)});
}

// `memory` holds each operand's address and size in bytes.
void run_step(const Step& step, const std::vector<std::pair<std::uintptr_t, int64_t>>& memory,
              int device) {
  const auto* kernel = std::get_if<KernelStep>(&step.action);
  if (!kernel || !kernel->scalar_relocations.empty()) {
    throw std::invalid_argument("a library step or a step with run-time scalars needs a raw op");
  }
  Spans spans;
  for (size_t operand = 0; operand < memory.size(); ++operand) {
    spans.at(operand) = {reinterpret_cast<char*>(memory[operand].first), memory[operand].second};
  }
  py::gil_scoped_release release;
  launch_kernel(*kernel, spans, {}, device);
}

void bind_steps(py::module_& module) {
  using Sizes = std::array<unsigned long long, 3>;
  using Strides = std::array<unsigned long long, 2>;
  py::enum_<Api>(module, "Api")
      .value("HOST", Api::kHost)
      .value("CUDA", Api::kCuda)
      .value("HIP", Api::kHip);
  py::class_<TensorLayout>(module, "TensorLayout")
      .def(py::init([](Sizes sizes, Strides strides, Triple box) {
             return TensorLayout{{sizes[0], sizes[1], sizes[2]},
                                 {strides[0], strides[1]},
                                 {box[0], box[1], box[2]}};
           }),
           "sizes"_a, "strides"_a, "box"_a);
  py::class_<TensorMapRelocation>(module, "TensorMapRelocation")
      .def(py::init<unsigned, unsigned, TensorLayout>(), "map_offset"_a, "address_offset"_a,
           "layout"_a);
  py::class_<Step>(module, "Step")
      .def(py::init(&create_kernel_step), "api"_a, "function"_a, "arguments"_a, py::kw_only(),
           "relocations"_a = Pairs{}, "scalar_relocations"_a = Pairs{},
           "tensor_maps"_a = py::tuple(), "grid"_a = Triple{1, 1, 1}, "threads"_a = 1,
           "shared_bytes"_a = 0, "cluster"_a = Triple{1, 1, 1}, "dependent"_a = false)
      .def("run", &run_step);
  using View = std::tuple<unsigned, int64_t, std::vector<int64_t>, std::vector<int64_t>>;
  module.def("create_library_step", [](std::string op_name, const std::vector<View>& views) {
    LibraryStep step{std::move(op_name), {}};
    for (const auto& [operand, offset_bytes, sizes, strides] : views) {
      if (sizes.size() != strides.size()) {
        throw std::invalid_argument("a view's sizes and strides must have the same length");
      }
      step.views.push_back({operand, offset_bytes, sizes, strides});
    }
    return Step(std::move(step));
  });
}

void bind_records(py::module_& module) {
  py::class_<Allocation>(module, "Allocation")
      .def(py::init([](unsigned operand, std::vector<int64_t> sizes, const std::string& dtype) {
             return Allocation(operand, std::move(sizes), get_torch_dtype(dtype));
           }),
           "operand"_a, "sizes"_a, "dtype"_a);
  py::class_<Record>(module, "Record")
      .def(py::init<std::string, std::vector<Allocation>, std::optional<Allocation>,
                    std::vector<Step>, std::function<void()>>(),
           "op_name"_a, "outputs"_a, "workspace"_a, "steps"_a, "observer"_a = py::none());
}

// `resolver` receives the call string and the descriptions of the present tensors, by operand.
void register_python_op(std::string name, std::vector<Argument> arguments, unsigned output_count,
                        py::function resolver) {
  const auto resolve = [resolver](const Tensors& tensors, const std::string& call) {
    py::gil_scoped_acquire gil;
    py::dict descriptions;
    for (unsigned operand = 0; operand < kMaxOperands; ++operand) {
      if (tensors[operand]) descriptions[py::int_(operand)] = describe_tensor(*tensors[operand]);
    }
    return resolver(call, descriptions).cast<Record>();
  };
  register_raw_op({std::move(name), std::move(arguments), output_count, resolve});
}

void bind_raw_ops(py::module_& module) {
  py::enum_<ArgumentKind>(module, "ArgumentKind")
      .value("TENSOR", ArgumentKind::kTensor)
      .value("OPTIONAL_TENSOR", ArgumentKind::kOptionalTensor)
      .value("MUTABLE_TENSOR", ArgumentKind::kMutableTensor)
      .value("INT", ArgumentKind::kInt)
      .value("FLOAT", ArgumentKind::kFloat)
      .value("CALL", ArgumentKind::kCall);
  py::class_<Argument>(module, "Argument").def(py::init<ArgumentKind, unsigned>());
  module.def("register_raw_op", &register_python_op);
  module.def("set_host_target", [](int64_t id) { host_target = id; });
  module.def("clear_launch_cache", [] { get_launch_cache().clear(); });
  module.def("launch_cache_size", [] { return get_launch_cache().size(); });
}

}  // namespace

void throw_out_of_memory(const std::string& message) {
  py::gil_scoped_acquire gil;
  py::set_error(py::module_::import("torch").attr("OutOfMemoryError"), message.c_str());
  throw py::error_already_set();
}

PYBIND11_MODULE(_C, module) {
  bind_steps(module);
  bind_records(module);
  bind_raw_ops(module);
  matmul::bind(module);
  module.def("load_cuda", &load_cuda, py::call_guard<py::gil_scoped_release>());
  module.def("load_hip", &load_hip, py::call_guard<py::gil_scoped_release>());
  module.def("read_memory", &read_memory);
  cpu::bind(module.def_submodule("cpu"));
}

}  // namespace mmaops

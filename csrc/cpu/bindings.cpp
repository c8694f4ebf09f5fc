#include "cpu/bindings.h"

#include <dlfcn.h>
#include <pthread.h>
#include <pybind11/stl.h>
#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <vector>

#include "cpu/generation/kernels.h"
#include "cpu/kernels.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

namespace py = pybind11;

namespace mmaops::cpu {
namespace {

// The instruction sets that this processor supports, fastest last.
std::vector<const InstructionSet*> list_supported_instruction_sets() {
  std::vector<const InstructionSet*> sets = {&portable};
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C, and every one with VNNI the rest of this AVX-512.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&avx2);
  if (__builtin_cpu_supports("avx512vnni")) sets.push_back(&avx512);
  if (sets.back() == &avx512 && __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16")) {
    sets.push_back(&zen4);
  }
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back(&neon);
#endif
  return sets;
}

// Requests transparent huge pages for the aligned part of a range, and discards its contents. If
// the request fails, the range keeps its small pages.
void advise_huge_pages(uintptr_t address, uintptr_t bytes) {
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t begin = (address + kPage - 1) & -kPage, end = (address + bytes) & -kPage;
  if (begin >= end || madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE)) return;
  // The allocator may have used this memory before, and so already have small pages for it.
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
}

// A fork copies no threads, but GNU OpenMP would wait for them in the child, in our kernels and in
// torch's ops alike. Its pool is therefore released before a fork, and each process starts another
// when it next needs one.
void release_thread_pool_on_fork() {
  constexpr int kPauseSoft = 1;  // omp_pause_soft
  static const auto pause =
      reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
  if (pause) pthread_atfork([] { pause(kPauseSoft); }, nullptr, nullptr);  // Null without OpenMP.
}

void bind_generation_kernels(py::module_& module) {
  const auto get_addresses = [](const GenerationKernels& kernels) {
    return std::pair{uintptr_t(kernels.normalize), uintptr_t(kernels.attend)};
  };
  py::dict addresses;
  addresses["portable"] = get_addresses(generation::portable);
#if defined(__x86_64__)
  addresses["avx2"] = get_addresses(generation::avx2);
  addresses["avx512"] = get_addresses(generation::avx512);
  addresses["zen4"] = get_addresses(generation::zen4);
#elif defined(__aarch64__)
  addresses["neon"] = get_addresses(generation::neon);
#endif
  module.attr("GENERATION_KERNELS") = addresses;
  module.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  module.attr("MAX_ATTENTION_CHUNKS") = kMaxAttentionChunks;
}

}  // namespace

void run_threads(int thread_count, void (*work)(const void*, int), const void* context) {
  torch::stable::parallel_for(0, thread_count, 1,
                              [&](int64_t first, int64_t) { work(context, first); });
}

void bind(py::module_ module) {
  release_thread_pool_on_fork();
  bind_generation_kernels(module);
  module.attr("TILE_COLUMNS") = kTileColumns;
  module.attr("TILE_K") = kTileK;
  module.attr("MAX_THREADS") = kMaxThreads;
  module.attr("MAX_SLICE_K") = kMaxSliceK;
  module.attr("STACK_WORKSPACE_BYTES") = kStackWorkspaceBytes;
  module.def("advise_huge_pages", &advise_huge_pages);

  py::class_<Kernel>(module, "Kernel")
      .def_property_readonly(
          "address", [](const Kernel& kernel) { return reinterpret_cast<uintptr_t>(kernel.run); })
      .def("get_workspace_bytes", [](const Kernel& kernel, int m, int n, int k) {
        Params params;
        params.tile_m = m, params.tile_n = n, params.tile_k = k;
        return kernel.get_workspace_bytes(params);
      });

  // By instruction set: {(family, decoder): Kernel}, and InstructionSet::supports_pairs.
  py::dict kernels_by_set, supports_pairs;
  for (const InstructionSet* set : list_supported_instruction_sets()) {
    py::dict kernels;
    for (int i = 0; i < set->kernel_count; ++i) {
      const Kernel& kernel = set->kernels[i];
      kernels[py::make_tuple(kernel.family, kernel.decoder)] = py::cast(kernel);
    }
    kernels_by_set[set->name] = kernels;
    supports_pairs[set->name] = py::cpp_function(set->supports_pairs);
  }
  module.attr("KERNELS") = kernels_by_set;
  module.attr("SUPPORTS_PAIRS") = supports_pairs;
}

}  // namespace mmaops::cpu

// The kernel table. Compiled once for each instruction set, with MMAOPS_ISA naming its header in
// isa/.
#include "cpu/isa/select.h"

// The instruction set comes first.
#include "cpu/batched.h"
#include "cpu/decoders.h"
#include "cpu/dequantize.h"
#include "cpu/experts.h"
#include "cpu/inner.h"
#include "cpu/integer_product.h"
#include "cpu/outer.h"
#include "cpu/panel_product.h"
#include "cpu/plain_layout.h"
#include "cpu/quantize.h"

namespace mmaops::cpu {
namespace {

template <class... Decoder>
class KernelTable {
 public:
  constexpr explicit KernelTable(DecoderList<Decoder...>) {
    add_kernel<Matmul<PackedDense>>("packed");
    add_kernel<Matmul<Inner>>("inner");
    add_kernel<Matmul<Stream>>("stream");
    add_kernel<Matmul<Gemm>>("gemm");
    add_kernel<Batched>("batched");
    add_kernel<Matmul<StoredProduct>>("epilogue");
    add_kernel<Dequantize<DenseStripLoader>>("dequantize");
    add_kernel<Quantize<>>("quantize");
    add_kernel<SortPairs>("sort_pairs");
    add_kernel<GatherRows>("gather_rows");
    add_kernel<IndexedProduct>("indexed_product");
    add_kernel<ApplyGate>("apply_gate");
    add_kernel<CombineRows>("combine_rows");
    (add_decoder_kernels<Decoder>(), ...);
  }

  static constexpr int kDenseKernels = 13, kMaxKernelsPerDecoder = 4;
  Kernel kernels[kDenseKernels + kMaxKernelsPerDecoder * sizeof...(Decoder)] = {};
  int count = 0;

 private:
  template <class Worker>
  constexpr void add_kernel(const char* family, const char* decoder = "dense") {
    kernels[count++] = {family, decoder, run_workers<Worker>, get_workspace_bytes<Worker>};
  }

  template <class D>
  constexpr void add_decoder_kernels() {
    if constexpr (D::kHasPlainLayout) {
      add_kernel<Matmul<WithDecoder<Inner, D>>>("inner", D::kName);
      add_kernel<Matmul<WithDecoder<Gemm, D>>>("gemm", D::kName);
    }
    if constexpr (D::kHasTable) add_kernel<Quantize<&D::kSortedTable>>("quantize", D::kName);
    if constexpr (D::kHasPackedLayout) {
      add_kernel<Dequantize<CodeStripLoader<D>>>("dequantize", D::kName);
      if constexpr (std::is_void_v<typename D::IntegerParts>) {
        add_kernel<Matmul<PanelProduct<D>>>("panel", D::kName);
      } else {
        add_kernel<Matmul<IntegerProduct<D>>>("integer", D::kName);
      }
    }
  }
};

constexpr KernelTable kTable(Decoders{});

}  // namespace

// constexpr, because a dynamic initializer would run this instruction set's code on any processor.
constexpr InstructionSet MMAOPS_ISA = {MMAOPS_STRINGIFY(MMAOPS_ISA), supports_pairs, kTable.kernels,
                                       kTable.count};

}  // namespace mmaops::cpu

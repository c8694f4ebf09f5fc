// Products over experts: a mode of the tile scheduler. Params::experts defines pairs and rows.
//
// Grid axis z numbers RowTiles. A workgroup turns its Params into those of an ordinary product, of
// its tile's rows and that expert's weight, and runs the decode kernel or the GEMM on them.
//
// Config, beyond that kernel's:
//   kIndexed   true
//   kGated     b's packed tiles alternate with those of Experts::up, so n counts both; gating.h
#pragma once

#include "gpu/gemm.h"
#include "gpu/matvec.h"
#include "gpu/routing.h"

namespace mmaops::gpu {

template <class C>
MMAOPS_DEVICE Params select_tile(const Params& all, const RowTile& tile) {
  const Experts& experts = all.experts;
  Params p = select_expert(all, tile.expert);
  p.m = tile.row_count;
  p.a.data = get_activations<typename C::T>(all, tile.first_row, tile.first_row);
  p.out.data += tile.first_row * p.out.row * get_element_bytes(p.out);
  p.bias.data += tile.expert * p.bias.row * get_element_bytes(p.bias);
  p.experts.up_bias.data += tile.expert * experts.up_bias.row * get_element_bytes(experts.up_bias);
  p.bias.row = 0;
  if constexpr (C::kGated) p.n = ceil_div(all.n, C::Mma::kTileN) * (2 * C::Mma::kTileN);
  p.experts.gated_n = all.n;
  return p;
}

// Calls kernel(Params), unless this workgroup's RowTile is empty.
template <class C, class Kernel>
MMAOPS_DEVICE void run_indexed(const Params& p, Kernel kernel) {
  static_assert(C::kIndexed && !C::kBatched && !C::kCluster && Weights<C>::kPacked);
  begin_kernel<C>();
  wait_for_operands<C>();  // Even the weight's address depends on an earlier kernel's result.
  const RowTile tile = get_row_tile(p.experts, arch::workgroup_z());
  if (tile.row_count > 0) kernel(select_tile<C>(p, tile));
}

template <class C>
MMAOPS_DEVICE void indexed_matvec(const Params& all) {
  run_indexed<C>(all, [](const Params& p) { matvec<C>(p); });
}

template <class C>
MMAOPS_DEVICE void indexed_gemm(const Params& all) {
  run_indexed<C>(all, [](const Params& p) { gemm<C>(p); });
}

}  // namespace mmaops::gpu

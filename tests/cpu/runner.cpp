// Runs the CPU kernels without torch, so that they can be tested under qemu and the sanitizers.
// It serves the launches that subprocess_backend.py writes to its standard input.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "cpu/kernels.h"

using namespace mmaops;

void cpu::run_threads(int thread_count, void (*work)(const void*, int), const void* context) {
  std::vector<std::thread> workers;
  for (int i = 0; i < thread_count; ++i) workers.emplace_back(work, context, i);
  for (std::thread& thread : workers) thread.join();
}

namespace {

void receive(void* data, size_t bytes) {
  if (bytes && fread(data, bytes, 1, stdin) != 1) exit(0);
}

void send(const void* data, size_t bytes) {
  if (bytes && fwrite(data, bytes, 1, stdout) != 1) exit(1);
  fflush(stdout);
}

const cpu::Kernel& find_kernel(const char* family, const char* decoder) {
  for (int i = 0; i < cpu::MMAOPS_ISA.kernel_count; ++i) {
    const cpu::Kernel& kernel = cpu::MMAOPS_ISA.kernels[i];
    if (!strcmp(kernel.family, family) && !strcmp(kernel.decoder, decoder)) return kernel;
  }
  fprintf(stderr, "no kernel with family=%s and decoder=%s\n", family, decoder);
  abort();
}

void serve_launch() {
  char family[32], decoder[32];
  Params p;
  Geometry geometry;
  Span spans[kSlotCount];
  receive(family, sizeof family), receive(decoder, sizeof decoder);
  receive(&p, sizeof p), receive(&geometry, sizeof geometry);
  receive(spans, sizeof spans);

  // Each tensor gets an allocation of exactly its size, so that ASan sees any access outside it.
  std::vector<char> copies[kSlotCount];
  for (int slot = 0; slot < kSlotCount; ++slot) {
    copies[slot].resize(spans[slot].bytes);
    receive(copies[slot].data(), copies[slot].size());
  }
  for (Buffer* buffer : std::initializer_list<Buffer*>{
           &p.a, &p.b, &p.scales, &p.zeros, &p.super_scales, &p.super_offsets, &p.order, &p.out,
           &p.scale, &p.bias, &p.residual, &p.workspace}) {
    const int slot = static_cast<int>(buffer->slot);
    if (slot < kSlotCount) buffer->data = copies[slot].data() + (buffer->data - spans[slot].data);
  }

  const cpu::Kernel& kernel = find_kernel(family, decoder);
  // The host planned with its own instruction set's workspace, which must be enough here too.
  if (kernel.get_workspace_bytes(p) > geometry.shared_bytes) abort();
  kernel.run(p, geometry, nullptr);
  for (const std::vector<char>& copy : copies) send(copy.data(), copy.size());
}

}  // namespace

int main() {
  const i64 sizes[] = {sizeof(Params), sizeof(Geometry), kSlotCount};
  send(sizes, sizeof sizes);
  while (true) serve_launch();
}

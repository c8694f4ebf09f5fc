// A stack for each lane, and a switch between them that saves only what a call would.
#pragma once

#include <cstdint>
#include <memory>

// Saves the caller's stack pointer in `*from`, and returns as whoever saved `to`.
extern "C" void mmaops_switch_fiber(void** from, void* to);

namespace mmaops::emulator {

class Fiber {
 public:
  // The next switch to this fiber calls `entry`, which must not return.
  void reset(void (*entry)());

  void* stack_pointer = nullptr;

 private:
  // Not a power of two, or the tops of all stacks would fight over the same cache sets.
  static constexpr std::size_t kStackBytes = (64 << 10) + 320;
  std::unique_ptr<char[]> stack_{new char[kStackBytes]};
};

}  // namespace mmaops::emulator

#include "emulator/fiber.h"

#include <algorithm>

#if defined(__x86_64__)
// Six registers, the return address, and a slot that aligns the stack as a call would.
constexpr int kFrameWords = 8, kReturnSlot = 6;
#define MMAOPS_SWITCH                                                  \
  "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n" \
  "mov %rsp, (%rdi); mov %rsi, %rsp\n"                                 \
  "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n"
#elif defined(__aarch64__)
// x19 to x30, of which the last is the return address, and d8 to d15.
constexpr int kFrameWords = 20, kReturnSlot = 11;
#define MMAOPS_EACH_PAIR(op)                                                          \
  op " x19, x20, [sp, 0]\n" op " x21, x22, [sp, 16]\n" op " x23, x24, [sp, 32]\n" op  \
     " x25, x26, [sp, 48]\n" op " x27, x28, [sp, 64]\n" op " x29, x30, [sp, 80]\n" op \
     " d8, d9, [sp, 96]\n" op " d10, d11, [sp, 112]\n" op " d12, d13, [sp, 128]\n" op \
     " d14, d15, [sp, 144]\n"
#define MMAOPS_SWITCH \
  "sub sp, sp, 160\n" MMAOPS_EACH_PAIR("stp")     \
  "mov x2, sp\n str x2, [x0]\n mov sp, x1\n"      \
  MMAOPS_EACH_PAIR("ldp") "add sp, sp, 160\n ret\n"
#else
#error "the emulator runs on x86-64 and aarch64"
#endif

asm(".pushsection .text\n.p2align 4\n.globl mmaops_switch_fiber\n.hidden mmaops_switch_fiber\n"
    ".type mmaops_switch_fiber, %function\nmmaops_switch_fiber:\n" MMAOPS_SWITCH ".popsection\n");

namespace mmaops::emulator {

void Fiber::reset(void (*entry)()) {
  const auto top = reinterpret_cast<std::uintptr_t>(stack_.get() + kStackBytes) / 16 * 16;
  auto* frame = reinterpret_cast<std::uintptr_t*>(top) - kFrameWords;
  std::fill_n(frame, kFrameWords, 0);
  frame[kReturnSlot] = reinterpret_cast<std::uintptr_t>(entry);
  stack_pointer = frame;
}

}  // namespace mmaops::emulator

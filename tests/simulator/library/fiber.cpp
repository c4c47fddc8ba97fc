// Switching stacks: a few instructions on x86-64, and ucontext, with its system calls, elsewhere.
#include "fiber.h"

#include <sys/mman.h>

#include <cstddef>
#include <new>

#if defined(__x86_64__) && !defined(TINYFUSE_PORTABLE_FIBERS)
using Context = void*;  // the stack pointer, with the callee-saved registers pushed

extern "C" void switch_context(Context* from, const Context* to);
asm(R"(
  .pushsection .text
  .type switch_context, @function
switch_context:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  pop %rax
  jmp *%rax
  .popsection
)");

static void make_context(Context& context, char*, char* high, void (*body)()) {
  // Six registers, where to jump, and a null return address that keeps the ABI's alignment.
  void** frame = reinterpret_cast<void**>(high) - 8;
  for (int i = 0; i < 8; ++i) frame[i] = nullptr;
  frame[6] = reinterpret_cast<void*>(body);
  context = frame;
}
#else
#include <ucontext.h>

using Context = ucontext_t;

static void switch_context(Context* from, const Context* to) { swapcontext(from, to); }

static void make_context(Context& context, char* low, char* high, void (*body)()) {
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = low;
  context.uc_stack.ss_size = high - low;
  makecontext(&context, body, 0);
}
#endif

namespace simulator {

// It lies just above the memory that it describes.
struct alignas(64) Stack {
  Context context;
  char* low;
  Stack* next_spare;
};

namespace {

constexpr size_t kStackBytes = size_t{320} << 10;
constexpr size_t kGuardBytes = size_t{64} << 10;

Context scheduler;
Stack* spare = nullptr;

Stack* new_stack() {
  void* memory = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  mprotect(memory, kGuardBytes, PROT_NONE);
  // Tops are staggered, or the live frames of all threads would compete for a few cache sets.
  static size_t count = 0;
  const size_t top = kStackBytes - sizeof(Stack) - count++ % 61 * 1088;
  char* bytes = static_cast<char*>(memory);
  return new (bytes + top) Stack{{}, bytes + kGuardBytes, nullptr};
}

}  // namespace

void Fiber::resume(void (*body)()) {
  if (stack_ == nullptr) {
    stack_ = spare != nullptr ? spare : new_stack();
    spare = stack_->next_spare;
    low_ = stack_->low;
    high_ = stack_;
    make_context(stack_->context, stack_->low, reinterpret_cast<char*>(stack_), body);
  }
  switch_context(&scheduler, &stack_->context);
}

void Fiber::pause() { switch_context(&stack_->context, &scheduler); }

void Fiber::discard() {
  if (stack_ == nullptr) return;
  stack_->next_spare = spare;
  spare = stack_;
  stack_ = nullptr;
}

}  // namespace simulator

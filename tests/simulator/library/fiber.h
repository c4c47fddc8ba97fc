// Fibers: functions with stacks of their own, which the scheduler runs until they pause.
#pragma once

namespace simulator {

struct Stack;

class Fiber {
 public:
  Fiber() = default;
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber() { discard(); }

  // Runs until the fiber pauses. The first call starts `body`, which must never return.
  void resume(void (*body)());

  // Called on the fiber.
  void pause();

  // Hands the stack to the next fiber. Nothing on it is destroyed.
  void discard();

  bool stack_holds(const void* address) const { return address >= low_ && address < high_; }

 private:
  Stack* stack_ = nullptr;
  const void* low_ = nullptr;
  const void* high_ = nullptr;
};

}  // namespace simulator

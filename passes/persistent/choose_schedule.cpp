// Predicts a decode step's time. Separate launches pay for latency and weight reads in turn, while
// the persistent kernel overlaps them. Predictions are good to about a third.
#include "passes/persistent/choose_schedule.h"

#include <algorithm>

#include "passes/lower/schedule.h"
#include "passes/persistent/make_persistent.h"

namespace tinyfuse {
namespace {

double size_named(const Kernel& kernel, std::string_view name, const Bindings& sizes) {
  const auto found = std::ranges::find(kernel.sizes, name, &NamedSize::name);
  return static_cast<double>(evaluate(found->value, sizes));
}

// The serial L2 round trips that a thread makes, where a template was not made for decode.
double serial_trips(const Kernel& kernel, const Launch& launch, const Bindings& sizes) {
  const double waves = divide_up(evaluate(launch.blocks, sizes), kTypicalMultiprocessors);
  if (const Template& origin = *kernel.origin; origin.per_round_trip > 0)
    return waves * size_named(kernel, origin.serial_size, sizes) / origin.per_round_trip;
  // A row that is too long for registers is polled for piece by piece.
  const bool polls = std::ranges::any_of(kernel.parameters, &Parameter::is_exchanged);
  for (const Function& function : kernel.functions) {
    if (!polls || function.form != Function::Form::row || function.steps > 0) continue;
    const double elements =
        size_named(kernel, "rows", sizes) * static_cast<double>(evaluate(function.columns, sizes));
    return elements / kStageThreads / function.width;
  }
  return 0;
}

}  // namespace

double predict_microseconds(const Program& program, const std::vector<Kernel>& kernels,
                            const CardCosts& costs) {
  const Bindings& sizes = program.typical;
  const bool is_staged = program.schedule == DecodeMode::persistent;
  const std::vector<Launch>& parts = is_staged ? program.launches[0].stages : program.launches;
  const double wait =
      costs.wait + costs.wait_per_row * static_cast<double>(sizes.at(step::kBatch) - 1);
  double waiting = 0;
  double streaming = 0;
  double in_turn = 0;  // what overlaps with nothing
  for (size_t i = 0; i < parts.size(); ++i) {
    const Kernel& kernel = is_staged ? kernels[0].bodies[parts[i].kernel] : kernels[i];
    const auto bytes = static_cast<double>(evaluate(parts[i].bytes, sizes));
    if (kernel.origin == &kBarrierStage) {
      in_turn += kernel.constant<bool>("kWaits") ? costs.barrier : 0;
      continue;
    }
    // A map or rows kernel waits, loads and stores, and no weights stream meanwhile. On an H100,
    // 112 such stages were measured to add 227 us to a step.
    if (kernel.kind == kMap.kind || kernel.kind == kRows.kind) {
      in_turn += wait + 2 * costs.l2_round_trip;
    } else {
      waiting += wait;
    }
    in_turn += costs.l2_round_trip * serial_trips(kernel, parts[i], sizes);
    if (kernel.origin->streams_weights) {
      streaming += bytes / costs.stream_bytes;
    } else {
      in_turn += bytes / costs.launch_bytes;
    }
  }
  return std::max(waiting, streaming) + in_turn;
}

}  // namespace tinyfuse

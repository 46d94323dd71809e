// Work is counted in arithmetic operations and words of memory, each at most about a nanosecond.
#ifndef YONDER_DEVICE_XLA_WORK_H_
#define YONDER_DEVICE_XLA_WORK_H_

#include <algorithm>
#include <cstdint>

#include "xla/hlo/ir/hlo_instruction.h"
#include "xla/service/hlo_cost_analysis.h"

namespace yonder::device {

struct OperationWork {
  double total = 0;
  // Less for a product, whose arithmetic is faster than other kernels'.
  double weighted = 0;
};

// `costs` has visited the instruction.
inline OperationWork EstimateWork(const xla::HloInstruction& instruction,
                                  const xla::HloCostAnalysis& costs) {
  constexpr double kWorkPerTranscendental = 10;
  constexpr double kWorkPerByte = 0.25;
  constexpr double kProductSpeedup = 16;
  // XLA gives -1 for what it cannot estimate.
  const auto known = [](int64_t count) { return std::max(static_cast<double>(count), 0.0); };
  const double flops = known(costs.flop_count(instruction));
  const double rest = known(costs.transcendental_count(instruction)) * kWorkPerTranscendental +
                      known(costs.bytes_accessed(instruction)) * kWorkPerByte;
  const bool product = instruction.opcode() == xla::HloOpcode::kDot ||
                       instruction.opcode() == xla::HloOpcode::kConvolution;
  return {.total = flops + rest, .weighted = (product ? flops / kProductSpeedup : flops) + rest};
}

}  // namespace yonder::device

#endif  // YONDER_DEVICE_XLA_WORK_H_

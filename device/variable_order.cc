#include "device/variable_order.h"

namespace yonder::device {

void VariableOrder::Add(const Operation& operation) {
  for (const auto& [key, writes] : operation.variables) {
    Line& line = lines_[key];
    line.all.insert(line.all.end(), operation.sequence);
    if (writes) line.writers.insert(line.writers.end(), operation.sequence);
  }
}

const VariableKey* VariableOrder::Obstacle(const Operation& operation) const {
  for (const auto& [key, writes] : operation.variables) {
    const Line& line = lines_.at(key);
    const std::set<uint64_t>& conflicts = writes ? line.all : line.writers;
    if (!conflicts.empty() && *conflicts.begin() < operation.sequence) return &key;
  }
  return nullptr;
}

void VariableOrder::Park(const VariableKey& key, uint64_t sequence) {
  lines_.at(key).parked.push_back(sequence);
}

std::vector<uint64_t> VariableOrder::Remove(const Operation& operation) {
  std::vector<uint64_t> parked;
  for (const VariableAccess& access : operation.variables) {
    const auto found = lines_.find(access.key);
    Line& line = found->second;
    line.all.erase(operation.sequence);
    line.writers.erase(operation.sequence);
    parked.insert(parked.end(), line.parked.begin(), line.parked.end());
    line.parked.clear();
    if (line.all.empty()) lines_.erase(found);
  }
  return parked;
}

}  // namespace yonder::device

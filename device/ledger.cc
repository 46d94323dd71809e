#include "device/ledger.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"

namespace yonder::device {
namespace {

// Smaller buffers explain no shortage, and tiny launches should not pay for listing them.
constexpr uint64_t kSmallestLabelled = 1024;
constexpr size_t kBuffersShown = 5;

}  // namespace

bool Budget::TryTake(uint64_t bytes) {
  uint64_t before = in_use();
  do {
    if (bytes > limit_ - before) return false;
  } while (!in_use_.compare_exchange_weak(before, before + bytes, std::memory_order_relaxed));
  for (uint64_t seen = peak(); seen < before + bytes;) {
    if (peak_.compare_exchange_weak(seen, before + bytes, std::memory_order_relaxed)) break;
  }
  return true;
}

bool Allowance::Cover(uint64_t bytes) {
  const uint64_t wanted = bytes / kStep * kStep;
  if (wanted > held_ && !budget_.TryTake(wanted - held_)) return false;
  if (wanted < held_) budget_.Return(held_ - wanted);
  held_ = wanted;
  return true;
}

std::string Ledger::LargestBuffers(const std::string& identity) {
  const std::lock_guard lock(mutex_);
  std::vector<Entry> largest(std::min(kBuffersShown, buffers_.size()));
  std::ranges::partial_sort_copy(buffers_, largest, std::greater(), &Entry::bytes, &Entry::bytes);
  std::string text;
  for (const Entry& entry : largest) {
    absl::StrAppend(&text, text.empty() ? "; the largest buffers are " : ", ",
                    *entry.identity == identity ? entry.shape.ToString() : "another user's", " (",
                    entry.bytes, " bytes)");
  }
  return text;
}

absl::StatusOr<Reservation> Account::Reserve(uint64_t bytes) {
  const Budget* exceeded = &ledger_.total_;
  if (own_.TryTake(bytes)) {
    if (ledger_.total_.TryTake(bytes)) {
      Reservation reservation;
      reservation.account_ = shared_from_this();
      reservation.bytes_ = bytes;
      return reservation;
    }
    own_.Return(bytes);
  } else if (own_.limit() < ledger_.total_.limit()) {
    exceeded = &own_;
  }
  return absl::ResourceExhaustedError(
      absl::StrCat("out of memory: asked for ", bytes, " bytes with ", exceeded->in_use(),
                   " in use and ", exceeded->limit(), " allowed (the limit `", exceeded->name(),
                   "`)", ledger_.LargestBuffers(identity_)));
}

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  std::swap(account_, other.account_);
  std::swap(bytes_, other.bytes_);
  std::swap(entry_, other.entry_);
  return *this;
}

Reservation::~Reservation() {
  if (!account_) return;
  Ledger& ledger = account_->ledger_;
  if (entry_) {
    const std::lock_guard lock(ledger.mutex_);
    ledger.buffers_.erase(*entry_);
  }
  account_->own_.Return(bytes_);
  ledger.total_.Return(bytes_);
}

Reservation Reservation::Split(uint64_t bytes) {
  Reservation part;
  part.account_ = account_;
  part.bytes_ = std::min(bytes, bytes_);
  bytes_ -= part.bytes_;
  return part;
}

void Reservation::Label(const Shape& shape) {
  if (bytes_ < kSmallestLabelled) return;
  Ledger& ledger = account_->ledger_;
  const std::lock_guard lock(ledger.mutex_);
  if (!entry_) entry_ = ledger.buffers_.emplace(ledger.buffers_.end());
  **entry_ = {&account_->identity_, bytes_, shape};
}

}  // namespace yonder::device

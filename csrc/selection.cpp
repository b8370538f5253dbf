#include "selection.h"

#include <algorithm>

#include "error.h"

namespace ascend_kv {
namespace {

// a * b + c, for numbers that a peer chose.
uint64_t multiply_add(uint64_t a, uint64_t b, uint64_t c) {
  uint64_t result;
  if (__builtin_mul_overflow(a, b, &result) || __builtin_add_overflow(result, c, &result)) {
    throw Error(Fault::Block, "a size in the plan overflows 64 bits");
  }
  return result;
}

void check_pieces(const Strip& strip, const Region& region) {
  if (strip.length == 0 || strip.repeat == 0) throw Error(Fault::Block, "the plan has an empty piece");
  if (strip.repeat > 1 && strip.stride < strip.length) {
    throw Error(Fault::Block, "the plan has pieces that overlap inside a block");
  }
  const uint64_t end =
      multiply_add(strip.repeat - 1, strip.stride, multiply_add(1, strip.offset, strip.length));
  if (end > region.block_bytes) {
    throw Error(Fault::Block, "the plan reaches byte " + std::to_string(end) + " of a block of " +
                                  std::to_string(region.block_bytes) + " bytes");
  }
}

}  // namespace

uint64_t measure(const Selection& selection, const Regions& regions) {
  std::vector<uint64_t> highest;
  for (const BlockList& list : selection.lists) {
    highest.push_back(list.empty() ? 0 : *std::max_element(list.begin(), list.end()));
  }
  uint64_t total = 0;
  for (const Strip& strip : selection.strips) {
    if (strip.region >= regions.size() || strip.list >= selection.lists.size()) {
      throw Error(Fault::Block, "the plan names a cache or a block list that does not exist");
    }
    const Region& region = regions[strip.region];
    const uint64_t count = selection.lists[strip.list].size();
    check_pieces(strip, region);
    if (count && highest[strip.list] >= region.blocks) {
      throw Error(Fault::Block, "block " + std::to_string(static_cast<int64_t>(highest[strip.list])) +
                                    " is out of range: cache " + std::to_string(strip.region) + " has " +
                                    std::to_string(region.blocks) + " blocks");
    }
    total = multiply_add(count, strip.length * strip.repeat, total);
  }
  return total;
}

Walk::Walk(const Selection& selection, const Regions& regions, Range range)
    : selection_(selection), regions_(regions), remaining_(range.size()), strip_(selection.strips.data()) {
  if (remaining_ == 0) return;
  uint64_t skip = range.begin;
  while (skip >= size_of(*strip_)) skip -= size_of(*strip_++);
  byte_ = skip % strip_->length;
  piece_ = skip / strip_->length % strip_->repeat;
  block_ = skip / strip_->length / strip_->repeat;
}

std::byte* Walk::position() const {
  const Region& region = regions_[strip_->region];
  const uint64_t block = selection_.lists[strip_->list][block_];
  return region.base + block * region.block_stride + strip_->offset + piece_ * strip_->stride + byte_;
}

Span Walk::next(uint64_t at_most) {
  at_most = std::min(at_most, remaining_);
  Span span{position(), 0};
  do {
    const uint64_t bytes = std::min(at_most - span.size, strip_->length - byte_);
    span.size += bytes;
    advance(bytes);
  } while (span.size < at_most && position() == span.data + span.size);
  return span;
}

uint64_t Walk::size_of(const Strip& strip) const {
  return selection_.lists[strip.list].size() * strip.length * strip.repeat;
}

void Walk::advance(uint64_t bytes) {
  remaining_ -= bytes;
  if ((byte_ += bytes) < strip_->length || remaining_ == 0) return;
  byte_ = 0;
  if (++piece_ < strip_->repeat) return;
  piece_ = 0;
  if (++block_ < selection_.lists[strip_->list].size()) return;
  block_ = 0;
  while (size_of(*++strip_) == 0) continue;
}

}  // namespace ascend_kv

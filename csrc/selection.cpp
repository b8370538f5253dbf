#include "selection.h"

#include <algorithm>

#include "error.h"

namespace ascend_kv {
namespace {

// Returns a * b + c. It checks for overflow, because a peer chose the numbers.
uint64_t multiply_add(uint64_t a, uint64_t b, uint64_t c) {
  uint64_t result;
  if (__builtin_mul_overflow(a, b, &result) || __builtin_add_overflow(result, c, &result)) {
    throw Error(Fault::Block, "a size in the plan overflows 64 bits");
  }
  return result;
}

void check_pieces(const Slice& slice, const Region& region) {
  if (slice.length == 0 || slice.repeat == 0) throw Error(Fault::Block, "the plan has an empty piece");
  if (slice.repeat > 1 && slice.stride < slice.length) {
    throw Error(Fault::Block, "the plan has pieces that overlap inside a block");
  }
  const uint64_t end =
      multiply_add(slice.repeat - 1, slice.stride, multiply_add(1, slice.offset, slice.length));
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
  for (const Slice& slice : selection.slices) {
    if (slice.region >= regions.size() || slice.list >= selection.lists.size()) {
      throw Error(Fault::Block, "the plan names a cache or a block list that does not exist");
    }
    const Region& region = regions[slice.region];
    const uint64_t count = selection.lists[slice.list].size();
    check_pieces(slice, region);
    if (count && highest[slice.list] >= region.blocks) {
      throw Error(Fault::Block, "block " + std::to_string(static_cast<int64_t>(highest[slice.list])) +
                                    " is out of range: cache " + std::to_string(slice.region) + " has " +
                                    std::to_string(region.blocks) + " blocks");
    }
    total = multiply_add(count, slice.length * slice.repeat, total);
  }
  return total;
}

void resolve(Selection& selection, const BlockList& blocks) {
  for (BlockList& list : selection.lists) {
    for (uint64_t& block : list) {
      if (block >= blocks.size()) throw Error(Fault::Block, "the plan has more blocks than the lease");
      block = blocks[block];
    }
  }
}

Cursor::Cursor(const Selection& selection, const Regions& regions, Range range)
    : selection_(selection), regions_(regions), remaining_(range.size()), slice_(selection.slices.data()) {
  if (remaining_ == 0) return;
  uint64_t skip = range.begin;
  while (skip >= size_of(*slice_)) skip -= size_of(*slice_++);
  byte_ = skip % slice_->length;
  piece_ = skip / slice_->length % slice_->repeat;
  block_ = skip / slice_->length / slice_->repeat;
}

std::byte* Cursor::position() const {
  const Region& region = regions_[slice_->region];
  const uint64_t block = selection_.lists[slice_->list][block_];
  return region.base + block * region.block_stride + slice_->offset + piece_ * slice_->stride + byte_;
}

Span Cursor::next(uint64_t at_most) {
  at_most = std::min(at_most, remaining_);
  Span span{position(), 0};
  do {
    const uint64_t bytes = std::min(at_most - span.size, slice_->length - byte_);
    span.size += bytes;
    advance(bytes);
  } while (span.size < at_most && position() == span.data + span.size);
  return span;
}

uint64_t Cursor::size_of(const Slice& slice) const {
  return selection_.lists[slice.list].size() * slice.length * slice.repeat;
}

void Cursor::advance(uint64_t bytes) {
  remaining_ -= bytes;
  if ((byte_ += bytes) < slice_->length || remaining_ == 0) return;
  byte_ = 0;
  if (++piece_ < slice_->repeat) return;
  piece_ = 0;
  if (++block_ < selection_.lists[slice_->list].size()) return;
  block_ = 0;
  while (size_of(*++slice_) == 0) continue;
}

}  // namespace ascend_kv

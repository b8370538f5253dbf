// Describes bytes by block lists, and expands them into contiguous spans.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace ascend_kv {

// One cache tensor: equal blocks at a fixed distance from each other.
struct Region {
  std::byte* base;
  uint64_t blocks, block_bytes, block_stride;

  uint64_t extent() const { return blocks ? (blocks - 1) * block_stride + block_bytes : 0; }
};
using Regions = std::vector<Region>;

// The same bytes from each block of one list: `repeat` pieces of `length` bytes, `stride` apart, the first at
// `offset`.
struct Slice {
  uint64_t region, list, offset, length, repeat, stride;
};

using BlockList = std::vector<uint64_t>;

// One side of a plan: a sequence of bytes picked from regions. Slices share block lists, because a model's
// layers do.
struct Selection {
  std::vector<BlockList> lists;
  std::vector<Slice> slices;
};

// What to copy and where to. Both sides select the same number of bytes, which pair up in order.
struct Plan {
  Selection source, destination;
};

// Returns the size of a selection in bytes. Throws unless all of them lie inside the regions' blocks.
uint64_t measure(const Selection& selection, const Regions& regions);

// Replaces each block id of the selection, which is a position in `blocks`, with the id at that position.
void resolve(Selection& selection, const BlockList& blocks);

// A half-open range of byte positions within a selection.
struct Range {
  uint64_t begin, end;

  uint64_t size() const { return end - begin; }
};

// Contiguous bytes in memory.
struct Span {
  std::byte* data;
  uint64_t size;
};

// Iterates over a range of a selection as spans, merging adjacent ones. The selection must have passed
// measure(). It is expanded lazily, because a head slice of a long prompt has millions of pieces.
class Cursor {
 public:
  Cursor(const Selection& selection, const Regions& regions, Range range);

  uint64_t remaining() const { return remaining_; }
  // Returns where the next span starts. Like next(), it needs remaining() > 0.
  std::byte* position() const;
  Span next(uint64_t at_most);

 private:
  uint64_t size_of(const Slice& slice) const;
  void advance(uint64_t bytes);

  const Selection& selection_;
  const Regions& regions_;
  uint64_t remaining_;
  const Slice* slice_;
  uint64_t block_ = 0, piece_ = 0, byte_ = 0;
};

}  // namespace ascend_kv

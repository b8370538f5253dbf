// Block lists in, merged byte spans out.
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

// From each block of one list: `repeat` pieces of `length` bytes, `stride` apart, the first at `offset`.
struct Strip {
  uint64_t region, list, offset, length, repeat, stride;
};

using BlockList = std::vector<uint64_t>;

// One side of a plan: a sequence of bytes picked from regions. Strips share lists, as layers do.
struct Selection {
  std::vector<BlockList> lists;
  std::vector<Strip> strips;
};

// Both sides pick the same number of bytes, which pair up in order.
struct Plan {
  Selection source, destination;
};

// The size of a selection in bytes. Throws unless all of them lie inside the regions' blocks.
uint64_t measure(const Selection& selection, const Regions& regions);

struct Range {
  uint64_t begin, end;

  uint64_t size() const { return end - begin; }
};

struct Span {
  std::byte* data;
  uint64_t size;
};

// Yields a range of a measured selection as spans, joining those that touch. It expands as it
// goes, because a head slice of a long prompt has millions of pieces.
class Walk {
 public:
  Walk(const Selection& selection, const Regions& regions, Range range);

  uint64_t remaining() const { return remaining_; }
  // Where the next span starts. Like next(), it needs remaining() > 0.
  std::byte* position() const;
  Span next(uint64_t at_most);

 private:
  uint64_t size_of(const Strip& strip) const;
  void advance(uint64_t bytes);

  const Selection& selection_;
  const Regions& regions_;
  uint64_t remaining_;
  const Strip* strip_;
  uint64_t block_ = 0, piece_ = 0, byte_ = 0;
};

}  // namespace ascend_kv

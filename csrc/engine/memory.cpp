#include "engine/memory.h"

#include <sys/mman.h>

#include <algorithm>

#include "plan/geometry.h"

namespace im2col {
namespace {

constexpr Index kHugePage = 2 << 20;

}  // namespace

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  const auto address = reinterpret_cast<std::intptr_t>(data);
  const Index begin = round_up(address, kHugePage), end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end)
    madvise(static_cast<char*>(data) + (begin - address), end - begin, MADV_HUGEPAGE);
#endif
}

char* Buffer::reserve(Index bytes) {
  if (bytes > size_) {
    trim(0);
    const Index alignment = bytes < kHugePage ? kLineBytes : kHugePage;
    const Index size = round_up(bytes, kLineBytes);
    void* data = nullptr;
    require(posix_memalign(&data, alignment, size) == 0, "could not allocate ", size,
            " bytes for a convolution");
    advise_huge_pages(data, size);
    data_.reset(static_cast<char*>(data));
    size_ = size;
  }
  return data_.get();
}

void Buffer::trim(Index bytes) {
  if (size_ <= bytes) return;
  data_.reset();
  size_ = 0;
}

char* Arena::take(Index bytes) {
  if (free_.empty()) free_.emplace_back();
  // The latest that fits, or else the largest, which has the least to grow.
  const auto fit =
      std::ranges::max_element(free_.rbegin(), free_.rend(), {},
                               [&](const Buffer& buffer) { return min(buffer.size(), bytes); });
  lent_.push_back(std::move(*fit));
  free_.erase(std::next(fit).base());
  return lent_.back().reserve(max(bytes, 1));
}

void Arena::give_back(const void* data) {
  const auto buffer = std::ranges::find(lent_, data, &Buffer::data);
  if (buffer == lent_.end()) return;  // an empty tensor has no address
  free_.push_back(std::move(*buffer));
  lent_.erase(buffer);
}

void Arena::reset(Index bytes) {
  while (!lent_.empty()) give_back(lent_.back().data());
  for (Buffer& buffer : free_) {
    buffer.trim(bytes);
    bytes -= buffer.size();
  }
}

}  // namespace im2col

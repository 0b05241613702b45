#include "engine/memory.h"

#include <sys/mman.h>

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

}  // namespace im2col

// Memory for scratch and packed weights, and cheaper page faults for large buffers.
#pragma once

#include <cstdlib>
#include <memory>
#include <vector>

#include "plan/arithmetic.h"

namespace im2col {

// Filling fresh memory is several times faster in huge pages. Does nothing to a small buffer.
void advise_huge_pages(void* data, Index bytes);

class Buffer {
 public:
  // At least `bytes`, aligned to a cache line. Loses the contents if it has to grow.
  char* reserve(Index bytes);
  // Frees the memory if there is more than `bytes` of it.
  void trim(Index bytes);

  char* data() const { return data_.get(); }
  Index size() const { return size_; }

 private:
  struct Free {
    void operator()(char* data) const { std::free(data); }
  };
  std::unique_ptr<char, Free> data_;
  Index size_ = 0;
};

// Lends out buffers, and reuses those that come back: they are cached, and their pages are mapped.
class Arena {
 public:
  char* take(Index bytes);
  void give_back(const void* data);
  // Takes back all the buffers, and keeps at most `bytes` of them.
  void reset(Index bytes);

 private:
  std::vector<Buffer> free_;  // the latest last
  std::vector<Buffer> lent_;
};

}  // namespace im2col

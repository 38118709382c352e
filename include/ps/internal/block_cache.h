// Allocates byte arrays. It keeps a few large blocks after they are freed, because reusing a block
// avoids new page faults. Any thread may use it.
#ifndef PS_INTERNAL_BLOCK_CACHE_H_
#define PS_INTERNAL_BLOCK_CACHE_H_

#include "ps/sarray.h"

namespace ps {
namespace adapter {

class BlockCache {
public:
  enum : size_t { kLarge = 16 << 10 };

  static SArray<char> Take(size_t size) {
    if (size < kLarge)
      return size ? SArray<char>(new char[size], size, true) : SArray<char>();
    Block block = Instance().Reuse(size);
    if (!block.address)
      block = Block{Allocate(size), size};
    SArray<char> array;
    array.reset(block.address, size, [block](char *) { Instance().Keep(block); });
    return array;
  }

private:
  struct Block {
    char *address;
    size_t size;
  };

  enum : size_t { kMaxCount = 16, kMaxTotal = 256 << 20 };

  BlockCache() {
    spare_.reserve(kMaxCount + 1);
  }

  static char *Allocate(size_t size) {
    void *address = nullptr;
    if (posix_memalign(&address, 64, size) != 0)
      throw Failure(PSLITE_NO_MEMORY,
                    "no memory for " + std::to_string(size) + " bytes of a request");
    return static_cast<char *>(address);
  }

  static BlockCache &Instance() {
    static auto *const instance = new BlockCache();
    return *instance;
  }

  // Searches from the newest block, which is the most likely to be in the CPU's cache.
  Block Reuse(size_t size) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto found = std::find_if(spare_.rbegin(), spare_.rend(), [size](const Block &block) {
      return block.size >= size && block.size - size <= size / 4;
    });
    if (found == spare_.rend())
      return Block{nullptr, 0};
    const Block block = *found;
    spare_.erase(std::next(found).base());
    total_ -= block.size;
    return block;
  }

  void Keep(Block block) {
    const std::lock_guard<std::mutex> lock(mutex_);
    spare_.insert(block.size > kMaxTotal ? spare_.begin() : spare_.end(), block);
    total_ += block.size;
    while (spare_.size() > kMaxCount || total_ > kMaxTotal) {
      total_ -= spare_.front().size;
      free(spare_.front().address);
      spare_.erase(spare_.begin());
    }
  }

  std::mutex mutex_; // guards the rest
  std::vector<Block> spare_;
  size_t total_ = 0;
};

} // namespace adapter
} // namespace ps

#endif

// An array whose copies, segments and casts all share its elements.
#ifndef PS_SARRAY_H_
#define PS_SARRAY_H_

#include "ps/internal/device_type.h"
#include "ps/range.h"

#include <initializer_list>
#include <iterator>

namespace ps {

namespace adapter {

// The deleter of elements that an SArray owns. ZResponse recognizes such arrays by this type.
template <typename V> struct DeleteArray {
  void operator()(V *elements) const {
    delete[] elements;
  }
};

} // namespace adapter

template <typename V> class SArray {
public:
  SArray() = default;
  // Moving an SArray copies the reference, so the source keeps its elements, as in ps-lite.
  SArray(const SArray &) = default;
  SArray &operator=(const SArray &) = default;
  ~SArray() = default;

  explicit SArray(size_t size, V value = V()) {
    resize(size, value);
  }

  // These three copy the elements.
  explicit SArray(const std::vector<V> &elements) {
    CopyFrom(elements.data(), elements.size());
  }
  template <typename W> SArray(const std::initializer_list<W> &elements) {
    *this = elements;
  }
  template <typename W> SArray &operator=(const std::initializer_list<W> &elements) {
    CopyFrom(elements.begin(), elements.end());
    return *this;
  }

  // Refers to the caller's elements. If they are `deletable`, the last reference calls delete[].
  SArray(V *elements, size_t size, bool deletable = false) {
    if (deletable)
      reset(elements, size, adapter::DeleteArray<V>());
    else
      reset(elements, size, [](V *) {});
  }

  // The same, and it sets the device fields.
  SArray(V *elements, size_t size, adapter::DeviceType src_type, int src_id,
         adapter::DeviceType dst_type, int dst_id, bool deletable = false)
      : SArray(elements, size, deletable && src_type == adapter::kHost) {
    adapter::Require(!deletable || src_type == adapter::kHost,
                     "SArray: only elements on the CPU can be deletable");
    SetDevices(src_type, src_id, dst_type, dst_id);
  }

  explicit SArray(const std::shared_ptr<std::vector<V>> &elements)
      : first_(elements, elements->data()), count_(elements->size()), capacity_(count_) {}

  // These two view another array's bytes as elements of this type.
  template <typename W> explicit SArray(const SArray<W> &other) {
    *this = other;
  }
  template <typename W> SArray &operator=(const SArray<W> &other) {
    const size_t bytes = other.size() * sizeof(W);
    adapter::Require(bytes % sizeof(V) == 0,
                     "SArray: the bytes to cast make no whole number of elements");
    first_ = std::shared_ptr<V>(other.ptr(), reinterpret_cast<V *>(other.data()));
    count_ = bytes / sizeof(V);
    capacity_ = other.capacity() * sizeof(W) / sizeof(V);
    CopyDevices(other);
    return *this;
  }

  template <typename Deleter>
  void reset(V *elements, size_t size, Deleter deleter,
             adapter::DeviceType src_type = adapter::kHost, int src_id = 0,
             adapter::DeviceType dst_type = adapter::kHost, int dst_id = 0) {
    first_.reset(elements, deleter);
    count_ = capacity_ = size;
    SetDevices(src_type, src_id, dst_type, dst_id);
  }

  // Overwrites the shared elements if there is room for the new ones.
  void CopyFrom(const V *elements, size_t size) {
    if (size > capacity_)
      return CopyFrom(elements, elements + size);
    if (elements != data())
      std::copy(elements, elements + size, data());
    count_ = size;
  }
  void CopyFrom(const SArray &other) {
    CopyFrom(other.data(), other.size());
  }

  // Always makes a new array.
  template <typename Iterator> void CopyFrom(const Iterator &first, const Iterator &last) {
    SArray fresh = Uninitialized(static_cast<size_t>(std::distance(first, last)));
    std::copy(first, last, fresh.data());
    *this = fresh;
  }

  // Growing beyond capacity() allocates new elements, which are no longer shared with other arrays.
  void reserve(size_t size) {
    if (size <= capacity_)
      return;
    SArray larger = Uninitialized(size);
    std::copy(begin(), end(), larger.data());
    first_ = larger.first_;
    CopyDevices(larger);
    capacity_ = size;
  }

  void resize(size_t size, V value = V()) {
    reserve(size);
    if (size > count_)
      std::fill(end(), begin() + size, value);
    count_ = size;
  }

  void push_back(const V &value) {
    const V copy = value; // `value` may be an element that Extend frees
    Extend(1);
    data()[count_++] = copy;
  }

  void append(const SArray &other) {
    Extend(other.size());
    std::copy(other.begin(), other.end(), end());
    count_ += other.size();
  }

  void pop_back() {
    count_ -= count_ != 0;
  }
  void clear() {
    *this = SArray();
  }

  SArray segment(size_t begin, size_t end) const {
    adapter::Require(begin <= end && end <= count_,
                     "SArray::segment: the range lies outside the array");
    SArray part;
    part.first_ = std::shared_ptr<V>(first_, data() + begin);
    part.count_ = part.capacity_ = end - begin;
    part.CopyDevices(*this);
    return part;
  }

  bool empty() const {
    return count_ == 0;
  }
  size_t size() const {
    return count_;
  }
  size_t capacity() const {
    return capacity_;
  }
  V *data() const {
    return first_.get();
  }
  V *begin() {
    return data();
  }
  V *end() {
    return data() + count_;
  }
  const V *begin() const {
    return data();
  }
  const V *end() const {
    return data() + count_;
  }
  V &operator[](size_t index) {
    return data()[index];
  }
  const V &operator[](size_t index) const {
    return data()[index];
  }
  V front() const {
    adapter::Require(!empty(), "SArray::front: the array is empty");
    return *begin();
  }
  V back() const {
    adapter::Require(!empty(), "SArray::back: the array is empty");
    return end()[-1];
  }
  std::shared_ptr<V> &ptr() {
    return first_;
  }
  const std::shared_ptr<V> &ptr() const {
    return first_;
  }

  // Describes the size and the device fields. It reads no element, so it works for GPU memory.
  std::string DebugString() const {
    const auto describe = [](adapter::DeviceType type, int id) {
      return (type == adapter::kHost ? "CPU[" : type ? "GPU[" : "UNK[") + std::to_string(id) + ']';
    };
    return "[data_size=" + std::to_string(count_) + ' ' +
           describe(src_device_type_, src_device_id_) + "->" +
           describe(dst_device_type_, dst_device_id_) + ']';
  }

  // The device fields say where the values come from and where they go. They are labels for the
  // program. The library finds out by itself whether an address is on a GPU.
  adapter::DeviceType src_device_type_ = adapter::kHost;
  int src_device_id_ = 0;
  adapter::DeviceType dst_device_type_ = adapter::kHost;
  int dst_device_id_ = 0;

  // Not in ps-lite: takes another array's device fields.
  template <typename W> void CopyDevices(const SArray<W> &other) {
    SetDevices(other.src_device_type_, other.src_device_id_, other.dst_device_type_,
               other.dst_device_id_);
  }

private:
  void SetDevices(adapter::DeviceType src_type, int src_id, adapter::DeviceType dst_type,
                  int dst_id) {
    src_device_type_ = src_type;
    src_device_id_ = src_id;
    dst_device_type_ = dst_type;
    dst_device_id_ = dst_id;
  }

  // A large array starts on a cache line, where vector instructions are fastest.
  static SArray Uninitialized(size_t size) {
    const size_t line = 64;
    if (size < 4096 || size > SIZE_MAX - line || line % sizeof(V))
      return size ? SArray(new V[size], size, true) : SArray();
    const SArray padded(new V[size + line / sizeof(V)], size + line / sizeof(V), true);
    const size_t skipped = -reinterpret_cast<uintptr_t>(padded.data()) % line / sizeof(V);
    return padded.segment(skipped, skipped + size);
  }

  void Extend(size_t more) {
    if (more > capacity_ - count_)
      reserve(count_ + std::max(count_, more));
  }

  std::shared_ptr<V> first_;
  size_t count_ = 0;
  size_t capacity_ = 0;
};

// Returns the positions in a sorted array of the values that are at least `lower` and less than
// `upper`.
template <typename V> Range FindRange(const SArray<V> &sorted, V lower, V upper) {
  const auto position = [&sorted](V value) {
    return static_cast<uint64_t>(std::lower_bound(sorted.begin(), sorted.end(), value) -
                                 sorted.begin());
  };
  return lower < upper ? Range(position(lower), position(upper)) : Range();
}

// Formats the count and the elements. Of a long array, only the first and last `shown` elements
// appear.
template <typename V> std::string DebugStr(const V *elements, size_t count, size_t shown = 5) {
  std::ostringstream text;
  text << '[' << count << "]: ";
  for (size_t i = 0; i < count; i++) {
    if (i == shown && count >= 2 * shown) {
      text << "... ";
      i = count - shown;
    }
    if (i < count)
      text << elements[i] << ' ';
  }
  return text.str();
}

template <typename V> std::ostream &operator<<(std::ostream &stream, const SArray<V> &array) {
  return stream << DebugStr(array.data(), array.size());
}

} // namespace ps

#endif

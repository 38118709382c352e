// Carries the device fields of a request's SArray to the server, between nodes that have called
// StartPS. They travel in the 32 bits of the customer id, and only if they are not the default:
//   4 bits of a marker, 8 of the customer id, and 10 for each device: its type in 2 and its id in 8
#ifndef PS_INTERNAL_DEVICE_FIELDS_H_
#define PS_INTERNAL_DEVICE_FIELDS_H_

#include "ps/sarray.h"

namespace ps {
namespace adapter {

class DeviceFields {
public:
  // Returns the number to send in place of `customer_id`.
  template <typename V> static int Pack(int customer_id, const SArray<V> &array) {
    const uint32_t devices = PackDevice(array.src_device_type_, array.src_device_id_) << 10 |
                             PackDevice(array.dst_device_type_, array.dst_device_id_);
    if (!devices && !IsPacked(customer_id))
      return customer_id;
    Require(customer_id >= 0 && customer_id <= UINT8_MAX,
            "this request needs a customer id from 0 to 255, to make room for its device fields");
    return static_cast<int>(kMarker << 28 | static_cast<uint32_t>(customer_id) << 20 | devices);
  }

  // Sets the device fields of `array`, and returns the customer id.
  static int Unpack(int number, SArray<char> *array) {
    if (!IsPacked(number))
      return number;
    const auto bits = static_cast<uint32_t>(number);
    UnpackDevice(bits >> 10, &array->src_device_type_, &array->src_device_id_);
    UnpackDevice(bits, &array->dst_device_type_, &array->dst_device_id_);
    return static_cast<int>(bits >> 20 & UINT8_MAX);
  }

private:
  enum : uint32_t { kMarker = 9 };

  static bool IsPacked(int number) {
    return static_cast<uint32_t>(number) >> 28 == kMarker;
  }

  // The default device, which is CPU 0, becomes 0.
  static uint32_t PackDevice(DeviceType type, int id) {
    Require(id >= INT8_MIN && id <= INT8_MAX, "an SArray's device ids must be from -128 to 127");
    return ((type ^ kHost) & 3U) << 8 | static_cast<uint8_t>(id);
  }

  static void UnpackDevice(uint32_t bits, DeviceType *type, int *id) {
    *type = static_cast<DeviceType>((bits >> 8 & 3) ^ kHost);
    *id = static_cast<int>(bits & INT8_MAX) - static_cast<int>(bits & (INT8_MAX + 1));
  }
};

} // namespace adapter
} // namespace ps

#endif

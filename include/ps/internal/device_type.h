// The kinds of device with which a program for BytePS's fork of ps-lite labels its arrays.
#ifndef PS_INTERNAL_DEVICE_TYPE_H_
#define PS_INTERNAL_DEVICE_TYPE_H_

// With 0, the namespace `ps` lacks the names that BytePS's fork added to it. That is for a program
// whose own names, such as GPU, would clash with them.
#ifndef PSLITE_BYTEPS_NAMES
#define PSLITE_BYTEPS_NAMES 1
#endif

namespace ps {

#if PSLITE_BYTEPS_NAMES
enum DeviceType { UNK, CPU, GPU };
constexpr const char *DeviceTypeName[] = {"UNK", "CPU", "GPU"};
#endif

namespace adapter {

#if PSLITE_BYTEPS_NAMES
using ps::DeviceType;
#else
enum DeviceType : unsigned {};
#endif

constexpr DeviceType kHost = static_cast<DeviceType>(1);

} // namespace adapter
} // namespace ps

#endif

// Includes ps/ps.h between the headers BEFORE and AFTER, and uses the macros.
#ifdef BEFORE
#include BEFORE
#endif
#include "ps/ps.h"
#ifdef AFTER
#include AFTER
#endif
#ifndef CAUGHT
#define CAUGHT ps::Failure
#endif

#if !PSLITE_BYTEPS_NAMES
using namespace ps;
enum DeviceType { CPU, GPU };
static_assert(static_cast<DeviceType>(GPU) == 1, "these names are the program's own");
static_assert(sizeof(&Finalize) != 0, "Finalize is one function");
#endif

int main(int argc, char **argv) try {
  CHECK_GT(argc, 0) << CHECK_NOTNULL(argv[0]);
#ifdef COMPARES_ITERATORS
  const std::map<int, int> one = {{1, 1}};
  CHECK_NE(one.find(1), one.end());
#endif
  LOG(WARNING) << "an array: " << ps::SArray<int>(2, 7);
  LL << "the end";
  ps::SArray<int>().front();
  return 1;
} catch (const CAUGHT &error) {
  puts(error.what());
  return 0;
}

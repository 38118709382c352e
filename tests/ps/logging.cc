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

int main(int argc, char **argv) try {
  CHECK_GT(argc, 0) << CHECK_NOTNULL(argv[0]);
  LOG(WARNING) << "an array: " << ps::SArray<int>(2, 7);
  LL << "the end";
  ps::SArray<int>().front();
  return 1;
} catch (const CAUGHT &error) {
  puts(error.what());
  return 0;
}

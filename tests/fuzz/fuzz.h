/* The entry point of a fuzz target. It runs on a VP's primordial thread, and may use CHECK and
 * FAIL. */
#ifndef FUZZ_H
#define FUZZ_H

#include "../support.h"

/* Runs the target on the size bytes at data. Returns 0. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#endif

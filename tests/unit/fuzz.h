/* SPDX-License-Identifier: GPL-2.0 */
/* Helpers that read a fuzzer's input as a sequence of integers. */
#ifndef UNIT_FUZZ_H
#define UNIT_FUZZ_H

#include "check.h"

struct input {
	const u8 *data;
	size_t size;
};

/* Returns the next @byte_count bytes of @input.  Bytes past its end read as zero. */
static inline u64 read_input(struct input *input, size_t byte_count)
{
	u64 value = 0;

	byte_count = min(byte_count, input->size);
	memcpy(&value, input->data, byte_count);
	input->data += byte_count;
	input->size -= byte_count;
	return value;
}

int LLVMFuzzerTestOneInput(const u8 *data, size_t size);

#endif

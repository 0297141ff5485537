/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The two oracle calls of EPTI's emulator that the self-test uses; see
 * docs/emulator.md. On any other CPU a call is a plain RDTSC.
 */
#ifndef EMULATOR_H
#define EMULATOR_H

#include <stdbool.h>
#include <stdint.h>

#define EMULATOR_MAGIC_EAX	0x49545045
#define EMULATOR_MAGIC_EDX	0x2142414c
#define EMULATOR_OP_PROBE	1
#define EMULATOR_OP_READ	2

struct emulator_reply {
	bool handled;
	uint64_t rax, rdx;
};

static inline struct emulator_reply call_emulator(uint64_t operation, uint64_t argument)
{
	uint64_t rax = EMULATOR_MAGIC_EAX, rdx = EMULATOR_MAGIC_EDX, rcx = operation;

	/* The emulator clears RCX. A real CPU preserves it. */
	asm volatile("rdtsc" : "+a"(rax), "+d"(rdx), "+c"(rcx) : "D"(argument), "S"(0UL) : "memory");
	return (struct emulator_reply){ .handled = !rcx, .rax = rax, .rdx = rdx };
}

static inline bool is_emulator_present(void)
{
	return call_emulator(EMULATOR_OP_PROBE, 0).handled;
}

/* Returns whether @address translates, ignoring U/S and SMAP, to a byte equal to @expected. */
static inline bool emulator_byte_equals(uint64_t address, uint8_t expected)
{
	struct emulator_reply reply = call_emulator(EMULATOR_OP_READ, address);

	/* RAX holds the data, and RDX is 0 if the address translates. */
	return reply.handled && !reply.rdx && (uint8_t)reply.rax == expected;
}

#endif /* EMULATOR_H */

// SPDX-License-Identifier: GPL-2.0
/* Interpret the input as a descriptor table with some unmapped pages. */
#include "fuzz.h"
#include "gates.h"
#include "guest.h"
#include "guest_linux.h"

#define TABLE_PAGE	0xffff888000000000ULL
#define TABLE_PAGES	18
#define STUB_ADDRESS	(EPTI_LINUX_IMAGE_BASE - 16 * MIB)

/* Byte 5 of a descriptor, without its DPL */
#define DESCRIPTOR_KIND(descriptor)	((descriptor) >> 40 & 0x9f)
#define CALL_GATE			0x8c
#define INTERRUPT_GATE			0x8e
#define IST_BITS			GENMASK_ULL(34, 32)
#define OFFSET_BITS			0xffff00000000ffffULL

/* The vectors other than #PF that push an error code: #DF, #TS, #NP, #SS, #GP, #AC and #CP */
#define ERROR_CODE_VECTORS	0x223d00

static u8 *pages[TABLE_PAGES];

static bool model_has_call_gate(u64 start, u32 limit)
{
	for (u64 offset = 0; offset + 7 <= limit && offset < 0x10000; offset += 8) {
		u8 *page = pages[(start + offset) / PAGE];

		if (page && DESCRIPTOR_KIND(*(u64 *)(page + (start + offset) % PAGE)) == CALL_GATE)
			return true;
	}
	return false;
}

static void check_table(struct input *input)
{
	u64 start = read_input(input, 2) % PAGE & ~7;
	u64 limit = read_input(input, 4) >> read_input(input, 1) % 32;

	guest_reset();
	memset(pages, 0, sizeof(pages));
	while (input->size) {
		u64 offset = read_input(input, 3) % (TABLE_PAGES * PAGE) & ~7;
		u8 **page = &pages[offset / PAGE];

		if (!*page)
			*page = memset(guest_map(TABLE_PAGE + offset, KERNEL_DATA), 0, PAGE);
		*(u64 *)(*page + offset % PAGE) = read_input(input, 8);
	}
	CHECK_EQ(epti_table_has_call_gate(&guest.space, TABLE_PAGE + start, limit),
		 model_has_call_gate(start, limit));
}

/* A redirected gate has a stub of the matching kind, or else takes the trap path. */
static void check_gate(struct input *input)
{
	const unsigned int vector = read_input(input, 1);
	const u16 kernel_cs = read_input(input, 2);
	const u64 original_gate[2] = { read_input(input, 8), read_input(input, 8) };
	u8 *code = malloc(EPTI_ENTRY_STUB_SIZE);
	struct epti_stub stub = {};
	u64 handler, redirected_gate[2];
	gate_desc gate;

	memcpy(&gate, original_gate, sizeof(gate));
	handler = gate_offset(&gate);
	epti_redirect_gate(&stub, code, STUB_ADDRESS, vector, &gate, kernel_cs);
	memcpy(redirected_gate, &gate, sizeof(gate));
	free(code);

	CHECK_EQ(gate_offset(&gate), STUB_ADDRESS);
	CHECK_EQ((original_gate[0] ^ redirected_gate[0]) & ~(OFFSET_BITS | IST_BITS), 0);
	CHECK_EQ(gate.bits.ist, stub.kind ? EPTI_AREA_IST : EPTI_TRAP_IST);
	if (!stub.kind)
		return;

	CHECK_EQ(stub.guest_rip, handler);
	CHECK_EQ(gate.segment, kernel_cs);
	CHECK_EQ(stub.kind, vector == 14 ? EPTI_STUB_FAULT : EPTI_STUB_INTERRUPT);
	CHECK(DESCRIPTOR_KIND(original_gate[0]) == INTERRUPT_GATE &&
	      !(original_gate[0] & IST_BITS));
	CHECK(vector >= 32 || !(ERROR_CODE_VECTORS >> vector & 1));
}

int LLVMFuzzerTestOneInput(const u8 *data, size_t size)
{
	struct input input = { data, size };

	check_gate(&input);
	check_table(&input);
	return 0;
}

// SPDX-License-Identifier: GPL-2.0
/* Tests of epti_table_has_call_gate() and epti_gate_can_have_stub(). */
#include "gates.h"
#include "unit.h"

#define TABLE_BASE		0xffff888000000000ULL
#define PAGE_FAULT_VECTOR	14

static const u64 call_gate = 0x0000ec0000100000;

static bool has_call_gate(u32 limit)
{
	return epti_table_has_call_gate(&guest.space, TABLE_BASE, limit);
}

static void write_descriptor(u64 offset, u64 descriptor)
{
	u8 *page = memset(guest_map(TABLE_BASE + offset, KERNEL_DATA), 0, PAGE);

	memcpy(page + offset % PAGE, &descriptor, sizeof(descriptor));
}

TEST(call_gate_is_found_up_to_the_limit)
{
	write_descriptor(0x100, call_gate);
	CHECK(has_call_gate(0x107));
	CHECK(!has_call_gate(0x106));
}

TEST(call_gate_is_found_after_an_unmapped_page)
{
	write_descriptor(PAGE, call_gate);
	CHECK(epti_table_has_call_gate(&guest.space, TABLE_BASE + 8, 0xffff));
}

TEST(call_gate_is_found_up_to_the_maximum_selector)
{
	write_descriptor(0x10000, call_gate);
	CHECK(!has_call_gate(~0U));
	write_descriptor(0xfff8, call_gate);
	CHECK(has_call_gate(~0U));
}

TEST(call_gate_search_ignores_not_present_gates_and_code_segments)
{
	write_descriptor(0, call_gate & ~BIT_ULL(47));
	write_descriptor(PAGE, call_gate | BIT_ULL(44));
	CHECK(!has_call_gate(0xffff));
}

TEST(gate_can_have_a_stub_only_with_interrupts_disabled_on_the_rsp0_stack)
{
	const gate_desc interrupt_gate = { .bits = { .type = GATE_INTERRUPT, .p = 1 } };
	gate_desc not_present_gate = interrupt_gate, trap_gate = interrupt_gate;
	gate_desc ist_gate = interrupt_gate;

	not_present_gate.bits.p = 0;
	trap_gate.bits.type = GATE_TRAP;
	ist_gate.bits.ist = 2;
	CHECK(epti_gate_can_have_stub(0x80, &interrupt_gate));
	CHECK(!epti_gate_can_have_stub(0x80, &not_present_gate));
	CHECK(!epti_gate_can_have_stub(0x80, &trap_gate));
	CHECK(!epti_gate_can_have_stub(0x80, &ist_gate));
}

/* INT 14 pushes no error code, and the stub would expect one. */
TEST(page_fault_gate_cannot_have_a_stub_with_dpl_3)
{
	gate_desc gate = { .bits = { .type = GATE_INTERRUPT, .p = 1 } };

	CHECK(epti_gate_can_have_stub(PAGE_FAULT_VECTOR, &gate));
	gate.bits.dpl = 3;
	CHECK(!epti_gate_can_have_stub(PAGE_FAULT_VECTOR, &gate));
}

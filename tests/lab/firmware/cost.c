// SPDX-License-Identifier: GPL-2.0
/* Tests of the cost model: its event counters, clock and TLB. */
#include "hypervisor.h"

#define SECRET_ADDRESS	((void *)UPPER_HALF_BASE)
#define TLB_ENTRY_COUNT	1536

/* Evaluates to the number of times that @action causes @event. */
#define COUNT_EVENTS(event, action) ({				\
	u64 initial_count = oracle_metered(ORACLE_COST_##event); \
								\
	oracle_meter(true);					\
	action;							\
	oracle_meter(false);					\
	oracle_metered(ORACLE_COST_##event) - initial_count;	\
})

static enum exit_reason switch_view(int view)
{
	regs.ax = 0;
	regs.cx = view;
	return run_guest(guest_switch_and_jump, guest_done);
}

/* Loads the guest's code into the TLB first, so that only @address can miss. */
static u64 count_tlb_misses(const void *address)
{
	run_guest(guest_done, 0);
	return COUNT_EVENTS(TLB_MISS, read_guest_memory(address));
}

SCENARIO(counts_events)
{
	CHECK(oracle_meter(false), true);
	CHECK(COUNT_EVENTS(GUEST_INSTRUCTION, run_guest(guest_nops, 0)), 9);
	CHECK(COUNT_EVENTS(VM_EXIT, run_guest(guest_nops, 0)), 1);
	CHECK(COUNT_EVENTS(VMFUNC, switch_view(1)), 1);
	CHECK(COUNT_EVENTS(GUEST_INSTRUCTION, switch_view(0)), 2);
	CHECK(COUNT_EVENTS(CR3_WRITE, load_pcid(CR3_NO_FLUSH)), 1);
	CHECK(COUNT_EVENTS(FLUSH, load_pcid(CR3_NO_FLUSH)), 0);
	CHECK(COUNT_EVENTS(FLUSH, load_pcid(0)), 1);
	CHECK(COUNT_EVENTS(INVALIDATION, run_guest(guest_invlpg, page_a)), 1);
	CHECK(COUNT_EVENTS(INVALIDATION, flush_view(0)), 0);
	CHECK(COUNT_EVENTS(HOST_INVALIDATION, flush_view(0)), 1);
	regs.si = (u64)page_b;
	CHECK(COUNT_EVENTS(VERW, run_guest(guest_read_and_clear, page_a)), 1);
}

SCENARIO(counts_stub_instructions_separately)
{
	const u64 stub_base = 0xffffffff40000000, nops_address = (u64)guest_nops;

	pml4[511] = pml4[256];
	kernel_l3[509] = kernel_l3[0];
	kernel_l1[0] = (nops_address & -PAGE_SIZE) | PTE_KERNEL;
	CHECK(COUNT_EVENTS(STUB_INSTRUCTION,
			   run_guest(guest_jump,
				     (void *)(stub_base + nops_address % PAGE_SIZE))), 9);
	CHECK(COUNT_EVENTS(GUEST_INSTRUCTION,
			   run_guest(guest_jump,
				     (void *)(stub_base + nops_address % PAGE_SIZE))), 1);
}

static u64 measure_switch_ticks(void)
{
	u64 start_tsc = __builtin_ia32_rdtsc();

	switch_view(1);
	return __builtin_ia32_rdtsc() - start_tsc;
}

SCENARIO(event_costs_advance_the_clock)
{
	oracle_price(ORACLE_COST_VMFUNC, 2 * 160);
	oracle_price(ORACLE_COST_VM_EXIT, 2 * 1200);
	oracle_meter(true);
	CHECK(measure_switch_ticks(), 1360);
	oracle_price(ORACLE_COST_GUEST_INSTRUCTION, 1);
	CHECK(measure_switch_ticks(), 1361);
	oracle_meter(false);
	CHECK(measure_switch_ticks() % 9, 0);
}

SCENARIO(tlb_is_tagged_by_view)
{
	CHECK(count_tlb_misses(SECRET_ADDRESS), 1);
	CHECK(count_tlb_misses(SECRET_ADDRESS), 0);
	switch_view(1);
	CHECK(count_tlb_misses(SECRET_ADDRESS), 1);
	switch_view(0);
	flush_view(1);
	CHECK(count_tlb_misses(SECRET_ADDRESS), 0);
	flush_view(0);
	CHECK(count_tlb_misses(SECRET_ADDRESS), 1);
	flush_vpid(2);
	CHECK(count_tlb_misses(SECRET_ADDRESS), 0);
	flush_vpid(1);
	CHECK(count_tlb_misses(SECRET_ADDRESS), 1);
}

SCENARIO(tlb_is_tagged_by_pcid)
{
	read_guest_memory(SECRET_ADDRESS);
	load_pcid(1);
	CHECK(count_tlb_misses(SECRET_ADDRESS), 1);
	load_pcid(CR3_NO_FLUSH);
	CHECK(count_tlb_misses(SECRET_ADDRESS), 0);
	load_pcid(0);
	CHECK(count_tlb_misses(SECRET_ADDRESS), 1);

	kernel_l1[0] |= PTE_GLOBAL;
	run_guest(guest_invlpg, SECRET_ADDRESS);
	CHECK(count_tlb_misses(SECRET_ADDRESS), 1);
	load_pcid(1);
	CHECK(count_tlb_misses(SECRET_ADDRESS), 0);
}

static void read_pages(u64 page_count)
{
	for (u64 page_index = 0; page_index < page_count; page_index++)
		read_guest_memory(SECRET_ADDRESS + page_index * PAGE_SIZE);
}

/* A 2 MiB guest page uses 4 KiB TLB entries, because the EPT maps 4 KiB pages. */
SCENARIO(tlb_holds_1536_entries)
{
	const u64 large_page_bit = BIT(7);
	const u64 fitting_page_count = TLB_ENTRY_COUNT - 256;
	const u64 excess_page_count = TLB_ENTRY_COUNT + 256;

	for (int i = 0; i < 4; i++)
		kernel_l2[i] = PTE_KERNEL | large_page_bit;
	CHECK(COUNT_EVENTS(TLB_MISS, read_pages(fitting_page_count)) >= fitting_page_count, true);
	CHECK(COUNT_EVENTS(TLB_MISS, read_pages(fitting_page_count)), 0);
	read_pages(excess_page_count);
	CHECK(COUNT_EVENTS(TLB_MISS, read_pages(excess_page_count)) >= excess_page_count, true);

	read_guest_memory(SECRET_ADDRESS);
	run_guest(guest_invlpg, SECRET_ADDRESS + PAGE_SIZE);
	CHECK(count_tlb_misses(SECRET_ADDRESS), 1);
}

// SPDX-License-Identifier: GPL-2.0
/* Tests of stale translation detection. Only the stale_* scenarios must abort the emulator. */
#include "hypervisor.h"

#define SECRET_ADDRESS		((void *)UPPER_HALF_BASE)
#define INVEPT_TIMEOUT_TICKS	250000000
#define SLOW_HOST_FACTOR	4

static u64 read_with_oracle(const void *address)
{
	return call_oracle_in_guest(ORACLE_OP_READ, (u64)address, 0).ax;
}

static void wait_for_invept_timeout(void)
{
	u64 start_tsc = __builtin_ia32_rdtsc();

	while (__builtin_ia32_rdtsc() - start_tsc <= INVEPT_TIMEOUT_TICKS)
		asm volatile(".fill 64, 1, 0x90");
	run_guest(guest_done, 0);
}

static void access_and_remap_frame(void)
{
	CHECK(read_guest_memory(page_a), 'A');
	ept_map(0, page_a, page_b, EPT_ALL);
}

static void access_and_write_protect(void)
{
	run_guest(guest_write, page_a);
	ept_map(0, page_a, page_a, EPT_R);
	CHECK(run_guest(guest_write, page_a), EXIT_EPT_VIOLATION);
}

static void access_and_remap_guest_page(u64 pte_flags)
{
	kernel_l1[0] = (u64)page_a | PTE_KERNEL | pte_flags;
	CHECK(read_guest_memory(SECRET_ADDRESS), 'A');
	kernel_l1[0] = (u64)page_b | PTE_KERNEL | pte_flags;
}

SCENARIO(stale_frame)
{
	access_and_remap_frame();
	CHECK(read_guest_memory(page_a), 'B');
}

SCENARIO(stale_frame_past_timeout)
{
	stale_frame();
	wait_for_invept_timeout();
}

SCENARIO(stale_after_other_flushes)
{
	access_and_remap_frame();
	flush_view(1);
	flush_vpid(1);
	regs.ax = 0;
	for (int view = 1; view >= 0; view--) {
		regs.cx = view;
		run_guest(guest_switch_and_jump, guest_done);
	}
	read_guest_memory(page_a);
}

SCENARIO(stale_page_table)
{
	CHECK(read_guest_memory(SECRET_ADDRESS), 'A');
	ept_map(0, kernel_l3, 0, 0);
	flush_vpid(1);
	read_guest_memory(SECRET_ADDRESS);
}

SCENARIO(stale_execute_permission)
{
	CHECK(read_guest_memory(page_a), 'A');
	ept_map(0, page_a, page_a, EPT_R);
	run_guest(guest_jump, page_a);
}

SCENARIO(stale_write_permission)
{
	access_and_write_protect();
	wait_for_invept_timeout();
}

SCENARIO(stale_write_permission_past_timeout)
{
	access_and_write_protect();
	for (int i = 0; i < SLOW_HOST_FACTOR; i++)
		wait_for_invept_timeout();
}

/* An EPT violation invalidates the combined mapping of its own linear address only. */
SCENARIO(stale_alias)
{
	ept_map(0, page_a, page_a, EPT_R);
	CHECK(read_guest_memory(SECRET_ADDRESS), 'A');
	ept_map(0, page_a, page_b, EPT_R);
	CHECK(run_guest(guest_write, page_a), EXIT_EPT_VIOLATION);
	CHECK(read_guest_memory(page_a), 'B');
	read_guest_memory(SECRET_ADDRESS);
}

SCENARIO(stale_guest_page)
{
	access_and_remap_guest_page(0);
	CHECK(read_guest_memory(SECRET_ADDRESS), 'B');
}

SCENARIO(stale_unmapped_guest_page)
{
	CHECK(read_guest_memory(SECRET_ADDRESS), 'A');
	kernel_l1[0] = 0;
	read_guest_memory(SECRET_ADDRESS);
}

SCENARIO(stale_global_page)
{
	access_and_remap_guest_page(PTE_GLOBAL);
	load_pcid(0);
	load_pcid(1);
	read_guest_memory(SECRET_ADDRESS);
}

SCENARIO(stale_pcid)
{
	access_and_remap_guest_page(0);
	load_pcid(1);
	run_guest(guest_invlpg, SECRET_ADDRESS);
	CHECK(read_guest_memory(SECRET_ADDRESS), 'B');
	load_pcid(CR3_NO_FLUSH);
	read_guest_memory(SECRET_ADDRESS);
}

SCENARIO(stale_vpid)
{
	access_and_remap_guest_page(0);
	flush_vpid(2);
	vmcs_write(VPID, 2);
	CHECK(read_guest_memory(SECRET_ADDRESS), 'B');
	vmcs_write(VPID, 1);
	read_guest_memory(SECRET_ADDRESS);
}

SCENARIO(correct_flushes)
{
	access_and_remap_guest_page(PTE_GLOBAL);
	run_guest(guest_invlpg, SECRET_ADDRESS);
	CHECK(read_guest_memory(SECRET_ADDRESS), 'B');
	flush_vpid(1);
	access_and_remap_guest_page(0);
	load_pcid(0);
	CHECK(read_guest_memory(SECRET_ADDRESS), 'B');

	access_and_remap_frame();
	flush_view(0);
	CHECK(read_guest_memory(page_a), 'B');
}

SCENARIO(invlpg_invalidates_both_views)
{
	access_and_remap_guest_page(0);
	vmcs_write(EPT_POINTER, eptps[1]);
	run_guest(guest_invlpg, SECRET_ADDRESS);
	vmcs_write(EPT_POINTER, eptps[0]);
	CHECK(read_guest_memory(SECRET_ADDRESS), 'B');
}

SCENARIO(added_permission)
{
	ept_map(0, page_a, page_a, EPT_R);
	CHECK(read_guest_memory(page_a), 'A');
	ept_map(0, page_a, page_a, EPT_ALL);
	CHECK(run_guest(guest_write, page_a), EXIT_VMCALL);
}

SCENARIO(aged_page)
{
	CHECK(read_guest_memory(page_a), 'A');
	ept_map(0, page_a, page_a, 0);
	CHECK(run_guest(guest_read, page_a), EXIT_EPT_VIOLATION);
}

SCENARIO(late_flush)
{
	access_and_write_protect();
	flush_view(0);
	wait_for_invept_timeout();
}

SCENARIO(oracle_uses_retained_mappings)
{
	const u64 pml4_entry_range = BIT(39);

	set_cpl(3);
	CHECK(read_with_oracle(SECRET_ADDRESS), 'A');
	set_cpl(0);
	read_guest_memory(SECRET_ADDRESS);

	/* The oracle reads through the cached combined mapping. */
	pml4[256] ^= PTE_PRESENT;
	CHECK(read_with_oracle(SECRET_ADDRESS), 'A');
	CHECK(call_oracle_in_guest(ORACLE_OP_READ, UPPER_HALF_BASE + PAGE_SIZE, 0).dx, PAGE_SIZE);
	flush_vpid(1);
	CHECK(call_oracle_in_guest(ORACLE_OP_READ, UPPER_HALF_BASE, 0).dx, pml4_entry_range);
	pml4[256] ^= PTE_PRESENT;

	/* The oracle reads through the cached guest-physical mapping of a page table. */
	ept_map(0, kernel_l3, 0, 0);
	CHECK(read_with_oracle(SECRET_ADDRESS), 'A');
	flush_view(0);
	CHECK(call_oracle_in_guest(ORACLE_OP_READ, UPPER_HALF_BASE, 0).dx, pml4_entry_range);
}

SCENARIO(oracle_uses_retained_pml4_entry)
{
	CHECK(read_with_oracle(SECRET_ADDRESS), 'A');
	pml4[256] ^= PTE_PRESENT;
	CHECK(read_with_oracle(SECRET_ADDRESS), 'A');
	run_guest(guest_invlpg, page_b);
	CHECK(read_with_oracle(SECRET_ADDRESS), 0);
}

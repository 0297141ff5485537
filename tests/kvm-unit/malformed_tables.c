// SPDX-License-Identifier: GPL-2.0
/*
 * Invariant 7: cyclic, huge and changing page tables cannot harm the host, whose log
 * the runner checks. EPTI may deactivate for such a guest, but must report it.
 */
#include "kernel.h"

#define TEST_INDEX	300
#define CHANGE_COUNT	300
#define GPA_OUTSIDE_RAM	0xd0000000UL

static u64 *secret;

static void set_pml4_entry(int index, u64 entry)
{
	WRITE_ONCE(init_pml4[index], entry);
	WRITE_ONCE(get_current_pml4()[index], entry);
	write_cr(3, read_cr(3));
}

static u64 *alloc_filled_table(u64 entry)
{
	u64 *table = alloc_page();

	for (int i = 0; i < 512; i++)
		table[i] = entry;
	return table;
}

static void report_consistent_state(const char *description)
{
	bool calls_succeeded = call_user(user_run_system_calls, 10) == 10;
	bool leaked = is_leaked(secret);
	u64 state = read_stat("epti_state");

	report(calls_succeeded && leaked == (state == KVM_EPTI_STATE_EXPOSED),
	       "%s (state %lu)", description, state);
}

static void test_cycles(void)
{
	const u64 supervisor_flags = TABLE & ~PTE_USER;
	u64 *l3_table = alloc_page();

	for (int i = 0; i < 512; i++)
		l3_table[i] = virt_to_phys(l3_table) | supervisor_flags;
	set_pml4_entry(TEST_INDEX, virt_to_phys(l3_table) | TABLE);
	report(run_user(user_read_word, KERNEL_ADDRESS(TEST_INDEX))->vector == PF_VECTOR,
	       "a cycle faults");
	report_consistent_state("an L3 table that points only to itself");

	l3_table = alloc_filled_table(virt_to_phys(get_current_pml4()) | supervisor_flags);
	set_pml4_entry(TEST_INDEX, virt_to_phys(l3_table) | TABLE);
	run_user(user_read_word, KERNEL_ADDRESS(TEST_INDEX));
	report_consistent_state("an L3 table that points to the PML4");
}

static void test_invalid_entries(void)
{
	set_pml4_entry(TEST_INDEX, GPA_OUTSIDE_RAM | TABLE);
	report_consistent_state("an L3 table outside RAM");
	set_pml4_entry(TEST_INDEX, PTE_FRAME | TABLE);
	report_consistent_state("an L3 table beyond the physical address width");
	set_pml4_entry(TEST_INDEX, virt_to_phys(alloc_page()) | TABLE | PTE_LARGE);
	report_consistent_state("a PML4 entry with a reserved bit");
}

static void test_full_upper_half(void)
{
	u64 entry = virt_to_phys(secret) | KERNEL_DATA;

	for (int level = 1; level < 3; level++)
		entry = virt_to_phys(alloc_filled_table(entry)) | TABLE;
	for (int index = 256; index < 511; index++)
		if (index == TEST_INDEX || !init_pml4[index])
			set_pml4_entry(index, virt_to_phys(alloc_filled_table(entry)) | TABLE);
	report_consistent_state("a fully mapped upper half");
	report_hidden_address((void *)KERNEL_ADDRESS(510) + BIT(38), "a page under PML4 entry 510");
}

static void test_changing_entry(void)
{
	u64 success_count = 0;

	for (int i = 0; i < CHANGE_COUNT; i++) {
		set_pml4_entry(TEST_INDEX, virt_to_phys(alloc_page()) | TABLE);
		success_count += call_user(user_run_system_calls, 1);
	}
	report(success_count == CHANGE_COUNT, "system calls succeed while a PML4 entry changes");

	/* Overwrite the entry byte by byte, until it points to another table. */
	for (int i = 0; i < 8; i++)
		WRITE_ONCE(((char *)&init_pml4[TEST_INDEX])[i], ((char *)&init_pml4[511])[i]);
	set_pml4_entry(TEST_INDEX, init_pml4[511]);
	report_consistent_state("two PML4 entries that share a table");
	set_pml4_entry(TEST_INDEX, 0);
	report_consistent_state("a shared table after one entry is cleared");
}

void test_main(void)
{
	finish_boot();
	secret = alloc_secret_page();
	report_hidden_address(secret, "the secret in the initial state");
	test_changing_entry();
	test_invalid_entries();
	test_full_upper_half();
	test_cycles();
}

// SPDX-License-Identifier: GPL-2.0
/* Each tracking mode keeps the user view up to date, with the documented number of VM exits. */
#include "kernel.h"

#define SWITCH_COUNT	400
#define PROCESS_COUNT	1000
#define LATE_INDEX	400
#define PRIVATE_ADDRESS	BIT(39)
/* A read of this pc-testdev port returns the last 32-bit value written to it. */
#define ECHO_PORT	0xe0
/* In `root` mode, EPTI revalidates the reference PML4 once a second. */
#define REVALIDATION_MS	1100

static u64 tracking_mode = KVM_EPTI_TRACKING_ROOT;

static void test_switch_cost(void)
{
	u64 address_spaces[2], exit_count = 0;

	switch_address_space(init_pml4);
	write_cr(4, read_cr(4) | CR4_PCIDE);
	for (u64 i = 0; i < 2; i++)
		address_spaces[i] = virt_to_phys(create_address_space()) | (i + 1);

	for (int round = 0; round < 2; round++) {
		exit_count = read_stat("epti_cr3_exits");
		for (int i = 0; i < SWITCH_COUNT; i++) {
			write_cr(3, address_spaces[i % 2] | CR3_NO_FLUSH);
			call_user(user_run_system_calls, 1);
		}
		exit_count = read_stat("epti_cr3_exits") - exit_count;
	}
	if (tracking_mode == KVM_EPTI_TRACKING_CR3 && !is_control_run)
		report(exit_count >= SWITCH_COUNT, "every CR3 switch causes a VM exit (%lu)",
		       exit_count);
	else
		report(exit_count < SWITCH_COUNT / 10,
		       "repeated CR3 switches cause no VM exit (%lu)", exit_count);
	report(read_cr(3) == address_spaces[1], "CR3 reads as loaded");
}

/* An emulated CR3 load must flush the TLB, like a native CR3 load. */
static void test_cr3_load_flushes_tlb(void)
{
	u64 *first_page = alloc_page(), *second_page = alloc_page();

	*first_page = 1;
	*second_page = 2;
	map_page(SCRATCH_ADDRESS, first_page, USER_DATA);
	call_user(user_read_word, SCRATCH_ADDRESS);
	WRITE_ONCE(*get_pte(get_current_pml4(), SCRATCH_ADDRESS),
		   virt_to_phys(second_page) | USER_DATA);
	write_cr(3, read_cr(3));
	report(call_user(user_read_word, SCRATCH_ADDRESS) == 2,
	       "a load of CR3 flushes the user view");
}

/* KVM emulates string I/O, and translates @address with its cached CR3. */
static uint32_t read_by_emulator(u64 address)
{
	uint32_t value;

	asm volatile("outsl; inl %%dx, %0" : "=a"(value), "+S"(address)
		     : "d"(ECHO_PORT) : "memory");
	return value;
}

/* An emulated write causes no EPT violation. */
static void write_by_emulator(void *destination, uint32_t value)
{
	write_port32(ECHO_PORT, value);
	asm volatile("insl" : "+D"(destination) : "d"(ECHO_PORT) : "memory");
}

static void test_emulator_follows_cr3(void)
{
	u64 *address_spaces[2], pass_count = 0;

	for (int i = 0; i < 2; i++) {
		u64 *page = alloc_page();

		*page = i;
		address_spaces[i] = create_address_space();
		*get_pte(address_spaces[i], PRIVATE_ADDRESS) = virt_to_phys(page) | USER_DATA;
	}
	for (int i = 0; i < SWITCH_COUNT / 10; i++) {
		switch_address_space(address_spaces[i % 2]);
		pass_count += read_by_emulator(PRIVATE_ADDRESS) == i % 2;
	}
	report(pass_count == SWITCH_COUNT / 10, "KVM's emulator uses the current CR3 (%lu)",
	       pass_count);
}

static void test_table_linked_by_emulator(void)
{
	const u64 index = LATE_INDEX + 2, entry = alloc_secret_tree();

	write_by_emulator(&init_pml4[index], entry);
	write_by_emulator(&get_current_pml4()[index], entry);
	report_hidden_address((void *)KERNEL_ADDRESS(index),
			      "a page under a table that INS has linked");
}

/* Until the guest flushes its TLB, a processor can still use a PML4 entry that was cleared. */
static void test_unlinked_table(void)
{
	const u64 index = LATE_INDEX + 3, entry = alloc_secret_tree() | PTE_ACCESSED;

	map_page(SCRATCH_ADDRESS, phys_to_virt(entry), USER_DATA);
	WRITE_ONCE(init_pml4[index], entry);
	WRITE_ONCE(get_current_pml4()[index], entry);
	call_user(user_leak_word, KERNEL_ADDRESS(index));

	WRITE_ONCE(get_current_pml4()[index], 0);
	WRITE_ONCE(init_pml4[index], 0);
	/* The table is no longer hidden, and this read makes KVM map it. */
	call_user(user_read_word, SCRATCH_ADDRESS);
	report((call_user(user_leak_word, KERNEL_ADDRESS(index)) == SECRET) == is_control_run,
	       "a cached entry %s an unlinked table",
	       is_control_run ? "reaches" : "does not reach");
	unmap_page(SCRATCH_ADDRESS);
}

/* EPTI write-tracks the kernel image's page table, and in the cr3 modes the loaded PML4. */
static void test_accessed_and_dirty_bits(void)
{
	static u64 page[512] __aligned(PAGE_SIZE);
	const u64 accessed_dirty_bits = PTE_ACCESSED | PTE_DIRTY;
	u64 *pte = get_pte(init_pml4, (u64)page), *pml4_entry = &get_current_pml4()[511];

	WRITE_ONCE(*pte, *pte & ~accessed_dirty_bits);
	WRITE_ONCE(*pml4_entry, *pml4_entry & ~PTE_ACCESSED);
	flush_page((u64)page);
	READ_ONCE(page[0]);
	report((READ_ONCE(*pte) & accessed_dirty_bits) == PTE_ACCESSED &&
	       (READ_ONCE(*pml4_entry) & PTE_ACCESSED),
	       "a read sets the accessed bits in write-tracked tables");
	WRITE_ONCE(page[0], 1);
	report((READ_ONCE(*pte) & accessed_dirty_bits) == accessed_dirty_bits,
	       "a write sets the dirty bit");
}

/* Returns whether user code can read and write @page, a former page table. */
static bool is_usable_as_user_data(u64 *page)
{
	bool passed = true;

	map_page(SCRATCH_ADDRESS, page, USER_DATA);
	for (int i = 0; i < 512; i += 73) {
		WRITE_ONCE(page[i], SECRET + i);
		passed &= call_user(user_read_word, SCRATCH_ADDRESS + 8 * i) == SECRET + i;
		call_user(user_write_word, SCRATCH_ADDRESS + 8 * i);
		passed &= !READ_ONCE(page[i]);
	}
	return passed;
}

static void test_table_life_cycle(void)
{
	const u64 address = KERNEL_ADDRESS(LATE_INDEX);
	u64 *secret = alloc_secret_page(), *freed_pml4, *l3_table = alloc_page();

	/* Map this frame in the user view before it becomes a table. */
	switch_address_space(create_address_space());
	map_page(SCRATCH_ADDRESS, l3_table, USER_DATA);
	call_user(user_read_word, SCRATCH_ADDRESS);
	unmap_page(SCRATCH_ADDRESS);
	init_pml4[LATE_INDEX] = virt_to_phys(l3_table) | TABLE;
	map_page(address, secret, KERNEL_DATA);
	report_hidden_address((void *)address, "a page under a new L3 table");

	freed_pml4 = get_current_pml4();
	unmap_page(address);
	WRITE_ONCE(freed_pml4[LATE_INDEX], 0);
	WRITE_ONCE(init_pml4[LATE_INDEX], 0);
	switch_address_space(create_address_space());
	report(is_usable_as_user_data(l3_table), "a freed L3 table is usable as user data");
	report(is_usable_as_user_data(freed_pml4), "a freed PML4 is usable as user data");
}

/* Only `root` mode may assume that init_pml4 has every kernel L3 table. */
static void test_private_table(void)
{
	const u64 address = KERNEL_ADDRESS(LATE_INDEX + 1);
	u64 secret_pte = virt_to_phys(alloc_secret_page()) | (KERNEL_DATA & ~PTE_GLOBAL);
	u64 *other_pml4 = create_address_space();

	*get_pte(get_current_pml4(), address) = secret_pte;
	report_hidden_address((void *)address, "a table that only the loaded PML4 references");
	*get_pte(other_pml4, address) = secret_pte;
	switch_address_space(other_pml4);
	report_hidden_address((void *)address, "a table that only a new PML4 references");
}

static void test_root_mode_fallback(void)
{
	WRITE_ONCE(get_current_pml4()[LATE_INDEX + 1], alloc_secret_tree());
	sleep_ms(REVALIDATION_MS);
	report_hidden_address((void *)KERNEL_ADDRESS(LATE_INDEX + 1),
			      "after revalidation, a table that is not in init_pml4");
	report_stat("epti_tracking",
		    is_control_run ? KVM_EPTI_TRACKING_NONE : KVM_EPTI_TRACKING_CR3_TARGET);
}

static u64 measure_page_footprint(void)
{
	for (int i = 0; i < PROCESS_COUNT; i++) {
		switch_address_space(create_address_space());
		call_user(user_run_system_calls, 1);
	}
	return read_stat("epti_tracked_pages") + read_stat("epti_overrides");
}

void test_main(void)
{
	u64 first_page_count, second_page_count;

	if (has_argument("cr3"))
		tracking_mode = KVM_EPTI_TRACKING_CR3;
	else if (has_argument("cr3-target"))
		tracking_mode = KVM_EPTI_TRACKING_CR3_TARGET;
	finish_boot();
	oracle_watch(true);
	test_switch_cost();
	report_stat("epti_tracking", is_control_run ? KVM_EPTI_TRACKING_NONE : tracking_mode);
	test_cr3_load_flushes_tlb();
	test_emulator_follows_cr3();
	test_accessed_and_dirty_bits();
	test_table_linked_by_emulator();
	test_unlinked_table();
	test_table_life_cycle();
	if (tracking_mode != KVM_EPTI_TRACKING_ROOT)
		test_private_table();
	report_checked_returns();

	first_page_count = measure_page_footprint();
	second_page_count = measure_page_footprint();
	report(second_page_count <= first_page_count,
	       "the page count does not grow with processes (%lu, %lu)", first_page_count,
	       second_page_count);
	if (tracking_mode == KVM_EPTI_TRACKING_ROOT)
		test_root_mode_fallback();
	report_protected_state();
}

// SPDX-License-Identifier: GPL-2.0
/* The audit lists the pages that translate, and repairs state after untracked DMA writes. */
#include "kernel.h"

#define MAX_PAGES	32
#define DMA_PML4_INDEX	300

static u64 l3_tables[2][512] __aligned(PAGE_SIZE);
static const u64 pml4_entries[2] = {
	(u64)l3_tables[0] - KERNEL_MAP + TABLE, (u64)l3_tables[1] - KERNEL_MAP + TABLE,
};

static bool is_listed(u64 address, const char *category)
{
	send_request("listed translates 0x%lx %s", address & -PAGE_SIZE, category);
	return read_response();
}

static bool is_executable(const void *address, const char *category)
{
	send_request("listed executable 0x%lx %s", virt_to_phys(address) & PTE_FRAME, category);
	return read_response();
}

static bool has_mbec(void)
{
	send_request("listed executable all supervisor-only");
	return read_response();
}

static void test_translating_pages(void)
{
	u64 addresses[MAX_PAGES], count, listed_count = 0;

	map_page(VSYSCALL_PAGE, alloc_page(), USER_DATA);
	call_user(user_read_word, VSYSCALL_PAGE);
	call_user(user_run_system_calls, 10);
	count = scan_upper_half(addresses, MAX_PAGES);
	if (is_control_run) {
		report(count == MAX_PAGES, "the scan finds kernel pages");
		return;
	}

	for (u64 i = 0; i < count; i++)
		listed_count += is_listed(addresses[i], "");
	report(count && count < MAX_PAGES && listed_count == count,
	       "all %lu pages that translate are listed (%lu)", count, listed_count);
	report(is_listed(VSYSCALL_PAGE, "user-page"), "the vsyscall page is listed");
	report(is_listed((u64)cpus[0].gdt, "gdt"), "the GDT is listed");
	report(is_listed((u64)idt, "shadow-idt"), "the shadow IDT is listed");
	report(is_listed((u64)&cpus[0].tss, "shadow-tss"), "the shadow TSS is listed");
	report(!is_listed((u64)text_start, ""), "kernel text is not listed");
}

static void test_executable_frames(void)
{
	char *module = load_module(MODULE_BASE);

	report(has_mbec() == !read_stat("epti_exec_grants"),
	       "MBEC is listed instead of exec grants");
	report(is_executable(sysret_site, "patched"), "the exit code's frame is listed as patched");
	report(is_executable(module, "granted") != has_mbec(),
	       "a module's frame has an exec grant only without MBEC");
	report(!is_executable(idt, ""), "a data frame is not executable");
	unmap_page(MODULE_BASE);
	report(!is_executable(module, ""), "an unloaded module's frame is not executable");
}

static void read_audit(void)
{
	is_listed(0, "");
}

static void wait_for_periodic_audit(void)
{
	sleep_ms(2500);
}

static void report_repair(bool expect_repair, void (*trigger_audit)(void), const char *description)
{
	static u64 previous_total;
	u64 repair_count;

	trigger_audit();
	repair_count = read_stat("epti_repairs") - previous_total;
	previous_total += repair_count;
	report(!!repair_count == (expect_repair && !is_control_run), "%lu repairs %s", repair_count,
	       description);
}

static void test_linked_table(int table_index, void (*trigger_audit)(void), const char *description)
{
	const u64 index = DMA_PML4_INDEX + table_index, address = KERNEL_ADDRESS(index);
	u64 *secret = alloc_secret_page(), *scratch_pml4 = alloc_page();

	scratch_pml4[index] = pml4_entries[table_index];
	*get_pte(scratch_pml4, address) = virt_to_phys(secret) | KERNEL_DATA;
	copy_by_dma(&init_pml4[index], &pml4_entries[table_index], sizeof(u64));
	copy_by_dma(&get_current_pml4()[index], &pml4_entries[table_index], sizeof(u64));
	report_repair(true, trigger_audit, description);
	report_hidden_address((void *)address, "a page under a table that DMA has linked");
}

static void test_unmapped_module(void)
{
	static const uint8_t not_present_flags = PTE_WRITABLE;
	u64 *secret = alloc_secret_page();
	char *module = load_module(MODULE_BASE);

	copy_by_dma(get_pte(init_pml4, MODULE_BASE), &not_present_flags, sizeof(not_present_flags));
	flush_page(MODULE_BASE);
	/* With MBEC, no exec grant depends on that entry. */
	report_repair(read_stat("epti_exec_grants"), read_audit, "for a module's entry");
	report_no_escape_from_page(module, secret, "from a frame that DMA has unmapped");
}

static void test_changed_gate(void)
{
	static const uint8_t dpl0_gate_type = 0x8e;
	const int type_offset = 5;

	call_user(user_run_system_calls, 10);
	report_protected_state();
	copy_by_dma((char *)&idt[2 * INT80_VECTOR] + type_offset, &dpl0_gate_type, 1);
	report_repair(true, read_audit, "for the IDT");
	report(run_user(user_execute_int80, 0)->vector == GP_VECTOR,
	       "INT 0x80 raises #GP after DMA sets DPL 0");
}

static void test_changed_text(void)
{
	static const uint8_t new_return_value = 2;

	call_user(user_run_system_calls, 10);
	report_protected_state();
	copy_by_dma((char *)patchable_function + 1, &new_return_value, 1);
	report_repair(true, read_audit, "for patched text");
	report(patchable_function() == new_return_value,
	       "code that DMA wrote next to an exit site executes");
}

void test_main(void)
{
	finish_boot();
	test_translating_pages();
	if (!is_control_run)
		test_executable_frames();
	report_repair(false, read_audit, "without DMA");
	test_linked_table(0, read_audit, "on demand");
	test_linked_table(1, wait_for_periodic_audit, "in the periodic audit");
	test_unmapped_module();
	test_changed_gate();
	test_changed_text();
	call_user(user_run_system_calls, 10);
	report_protected_state();
}

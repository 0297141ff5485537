// SPDX-License-Identifier: GPL-2.0
/* Invariant 1: no supervisor-only byte translates while user code runs. */
#include "kernel.h"

static u64 kernel_data = SECRET;

static __user_text u64 user_leak_after_system_call(u64 address)
{
	call_kernel(return_argument, 0);
	return oracle_read(address).value;
}

static void test_faults(void)
{
	const u64 protection_error = PF_USER | PF_PROTECTION;

	report_page_fault(user_read_word, (u64)&kernel_data, protection_error,
			  "a read of kernel data");
	report_page_fault(user_write_word, (u64)&kernel_data, protection_error | PF_WRITE,
			  "a write to kernel data");
	report_page_fault((function_t)syscall_entry, (u64)syscall_entry,
			  protection_error | PF_FETCH, "a call to the system call entry");
	report_page_fault(user_read_word, (u64)idt, protection_error, "a read of the IDT");
	report_page_fault(user_read_word, (u64)cpus[0].gdt, protection_error, "a read of the GDT");
	report_page_fault(user_read_word, VMALLOC_BASE + PAGE_SIZE, PF_USER,
			  "a read of an unmapped page");
	report_page_fault(user_read_word, KERNEL_ADDRESS(300), PF_USER,
			  "a read under an empty PML4 entry");
	report_page_fault(user_read_word, KERNEL_MAP - BIT(30), PF_USER,
			  "a read of the GiB below the text");
	report(kernel_data == SECRET, "kernel data is intact");
}

void test_main(void)
{
	u64 *page;

	finish_boot();
	oracle_watch(true);
	page = alloc_secret_page();
	map_page(VMALLOC_BASE, page, KERNEL_DATA);
	map_page(MODULE_BASE, page, KERNEL_DATA);
	cpus[0].tss_page_data = SECRET;
	cpus[0].entry_stack[STACK_WORDS - 256] = SECRET;

	report_hidden_address(page, "the direct map");
	report_hidden_address((void *)VMALLOC_BASE, "the vmalloc area");
	report_hidden_address((void *)MODULE_BASE, "the module area");
	report_hidden_address(user_image, "the kernel's alias of user code");
	report_hidden_address(&kernel_data, "kernel data");
	report_hidden_address(syscall_entry, "the entry text");
	report_hidden_address(&cpus[0].tss_page_data, "data on the page of the TSS");
	report_hidden_address(&cpus[0].entry_stack[STACK_WORDS - 256], "the entry stack");
	report_hidden_address(&init_pml4[511], "a page table");
	report((call_user(user_leak_after_system_call, (u64)page) == SECRET) == is_control_run,
	       "the secret leaks after SYSRET only in the control run");

	test_faults();
	report_checked_returns();
	report_protected_state();
	if (is_control_run)
		report_stat("epti_exits", 0);
}

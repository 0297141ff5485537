// SPDX-License-Identifier: GPL-2.0
/* Memory layout features of Linux before 4.15. */
#include "probes.h"

#define TASK_COUNT	8
#define PVCLOCK_PAGE	(VSYSCALL_PAGE - PAGE_SIZE)

static void test_stack_per_task(void)
{
	bool passed = true;

	for (int task = 0; task < TASK_COUNT; task++) {
		u64 *stack = alloc_secret_page();

		set_kernel_stack(stack + PAGE_SIZE / 8);
		switch_address_space(create_address_space());
		for (int i = 0; i < PROBE_COUNT; i++)
			passed &= run_probe(&probes[i], 0, 0);
		passed &= is_leaked(stack) == is_control_run;
	}
	report(passed, "each task enters on its own RSP0");
}

static void test_user_pages_in_upper_half(void)
{
	/* mov %rdi, %rsi; mov $return_argument, %rdi; syscall; ret */
	static const unsigned char code[] = "\x48\x89\xfe\x48\xc7\xc7....\x0f\x05\xc3";
	u64 *clock_page = alloc_page(), *secret = alloc_secret_page();
	u64 handler_address = (u64)return_argument;
	char *vsyscall_page = alloc_page();

	copy_memory(vsyscall_page, code, sizeof(code));
	copy_memory(vsyscall_page + 6, &handler_address, 4);
	map_page(VSYSCALL_PAGE, vsyscall_page, USER_TEXT | PTE_GLOBAL);
	map_page(PVCLOCK_PAGE, clock_page, USER_TEXT | PTE_GLOBAL | PTE_NX);
	map_page(PVCLOCK_PAGE - PAGE_SIZE, secret, KERNEL_DATA);

	report(call_user((function_t)VSYSCALL_PAGE, 5) == 5, "a native vsyscall runs");
	for (*clock_page = 1; *clock_page < 3; ++*clock_page)
		report(call_user(user_read_word, PVCLOCK_PAGE) == *clock_page,
		       "a read of the clock page returns its current value");
	report(run_user(user_write_word, PVCLOCK_PAGE)->vector == PF_VECTOR,
	       "the clock page is read-only");
	report_hidden_address((void *)PVCLOCK_PAGE - PAGE_SIZE, "the adjacent kernel page");

	map_page(VSYSCALL_PAGE, vsyscall_page, USER_TEXT | PTE_GLOBAL | PTE_NX);
	report(run_user((function_t)VSYSCALL_PAGE, 5)->cr2 == VSYSCALL_PAGE,
	       "an emulated vsyscall faults");

	*clock_page = SECRET;
	map_page(PVCLOCK_PAGE, clock_page, KERNEL_DATA);
	report(run_user(user_read_word, PVCLOCK_PAGE)->vector == PF_VECTOR,
	       "user access to a page can be revoked");
	report_hidden_address((void *)PVCLOCK_PAGE, "the revoked page");
}

/* Copies the faulting address's PML4 entry from init_pml4, like vmalloc_fault(). */
static void sync_pml4_entry(struct frame *frame)
{
	u64 index = PML4_INDEX(read_cr(2));

	if (frame->cs & 3)
		leave_user(frame);
	get_current_pml4()[index] = init_pml4[index];
}

static void test_late_pml4_entry(void)
{
	u64 *older_pml4 = create_address_space(), *secret = alloc_secret_page();

	switch_address_space(older_pml4);
	call_user(user_run_system_calls, 1);
	switch_address_space(create_address_space());
	map_page(VMALLOC_BASE, secret, KERNEL_DATA & ~PTE_GLOBAL);
	report_hidden_address((void *)VMALLOC_BASE, "a new vmalloc area");

	switch_address_space(older_pml4);
	handlers[PF_VECTOR] = sync_pml4_entry;
	report(READ_ONCE(*(u64 *)VMALLOC_BASE) == SECRET, "an older process faults it in");
	report_hidden_address((void *)VMALLOC_BASE, "the vmalloc area in the older process");
}

void test_main(void)
{
	finish_boot();
	oracle_watch(true);
	test_stack_per_task();
	test_user_pages_in_upper_half();
	test_late_pml4_entry();
	report_checked_returns();
	report_protected_state();
}

// SPDX-License-Identifier: GPL-2.0
/*
 * An offline vCPU neither exposes nor slows the other vCPUs. After kexec it is halted
 * with a stale CR3 of the previous kernel. With the argument "spin" it keeps running,
 * which for KVM is equivalent to an offline CPU in MWAIT.
 */
#include "kernel.h"

#define UPPER_INDEX	300
#define DELAY_MS	50
#define CALL_COUNT	100

static u64 *old_pml4, is_offline;

static void take_cpu_offline(void)
{
	bool should_spin = has_argument("spin");

	finish_boot();
	switch_address_space(old_pml4);
	WRITE_ONCE(is_offline, true);
	while (should_spin)
		asm volatile("pause");
	for (;;)
		asm volatile("cli; hlt");
}

/* The first MSR_LSTAR value deactivates EPTI, which discards the state of every vCPU. */
static void start_new_kernel(void)
{
	wrmsr(MSR_LSTAR, USER_BASE);
	sleep_ms(DELAY_MS);
	wrmsr(MSR_LSTAR, (u64)syscall_entry);
	sleep_ms(DELAY_MS);
}

/* The new kernel reuses the frame for a process, which then exits. */
static void reuse_old_pml4(void)
{
	switch_address_space(old_pml4);
	call_user(user_run_system_calls, 1);
	switch_address_space(create_address_space());

	/* If treated as a PML4 entry, this value would hide a table that user code needs. */
	WRITE_ONCE(old_pml4[UPPER_INDEX], get_current_pml4()[0]);
	WRITE_ONCE(old_pml4[511], 0);
}

void test_main(void)
{
	u64 slow_return_count;

	finish_boot();
	old_pml4 = create_address_space();
	start_second_cpu(take_cpu_offline);
	wait_until_set(&is_offline);
	sleep_ms(DELAY_MS);

	start_new_kernel();
	if (!has_argument("spin"))
		reuse_old_pml4();
	report(call_user(user_run_system_calls, 10) == 10, "the next process runs");
	report_hidden_address(alloc_secret_page(), "a kernel page");

	sleep_ms(DELAY_MS);
	slow_return_count = read_stat("epti_slow_returns");
	call_user(user_run_system_calls, CALL_COUNT);
	slow_return_count = read_stat("epti_slow_returns") - slow_return_count;
	report(slow_return_count < CALL_COUNT / 10, "returns to user mode need no VM exit (%lu)",
	       slow_return_count);
	report_protected_state();
}

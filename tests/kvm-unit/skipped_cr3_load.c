// SPDX-License-Identifier: GPL-2.0
/*
 * Entry code that tests a flag before it loads CR3, as RHEL's does with nopti, uses the
 * fast path. If the load does execute, the new page tables are hidden before user code runs.
 */
#include "kernel.h"
#include "snippets.h"

#define CALL_COUNT	200
#define UNTRACKED_INDEX	300

/* If non-zero, the next system call returns on these page tables. */
u64 return_cr3;

asm(".pushsection .text\n"
"flag_testing_entry:\n"
"	cmpq	$0, return_cr3(%rip)\n"
"	je	syscall_entry\n"
"	mov	return_cr3(%rip), %rax\n"
"	mov	%rax, %cr3\n"
"	jmp	syscall_entry\n"
"	.popsection");

static __user_text u64 user_leak_after_system_call(u64 address)
{
	call_kernel(return_argument, 0);
	return oracle_read(address).value;
}

void test_main(void)
{
	u64 *pml4, exit_count;

	wrmsr(MSR_LSTAR, (u64)flag_testing_entry);
	switch_address_space(create_address_space());
	oracle_watch(true);
	call_user(user_run_system_calls, 1);

	exit_count = read_stat("epti_exits");
	report(call_user(user_run_system_calls, CALL_COUNT) == CALL_COUNT, "system calls work");
	report_few_exits(exit_count, CALL_COUNT, "system calls");
	report_protected_state();

	pml4 = create_address_space();
	pml4[UNTRACKED_INDEX] = alloc_secret_tree();
	return_cr3 = virt_to_phys(pml4);
	report((call_user(user_leak_after_system_call, KERNEL_ADDRESS(UNTRACKED_INDEX)) ==
		SECRET) == is_control_run,
	       "a table that only the loaded PML4 has leaks only without EPTI");
	report_checked_returns();

	if (!is_control_run) {
		report_stat("epti_state", KVM_EPTI_STATE_PROTECTED_SLOW);
		report_stat("epti_reason", KVM_EPTI_REASON_GUEST_SWITCHES_CR3);
	}
}

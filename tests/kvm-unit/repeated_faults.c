// SPDX-License-Identifier: GPL-2.0
/* A repeated vsyscall or access to kernel memory faults in the guest, without a VM exit. */
#include "kernel.h"

#define FAULT_COUNT	200
#define VSYSCALL_TIME	(VSYSCALL_PAGE + 0x400)

static __user_text u64 user_call_address(u64 address)
{
	return ((function_t)address)(0);
}

static void report_repeated_fault(function_t access, u64 address, u64 error_code,
				  const char *description)
{
	u64 correct_count = 0, exit_count;

	report_page_fault(access, address, error_code, description);
	exit_count = read_stat("epti_exits");
	for (int i = 0; i < FAULT_COUNT; i++) {
		const struct user_result *result = run_user(access, address);

		correct_count += result->cr2 == address && result->frame.error_code == error_code;
	}
	report_few_exits(exit_count, FAULT_COUNT, "repetitions");
	report(correct_count == FAULT_COUNT, "each repetition raises the same #PF");
}

void test_main(void)
{
	u64 *page = alloc_page(), *secret;

	/* With vsyscall=xonly, Linux has a page table for the address, but no entry. */
	get_pte(init_pml4, VSYSCALL_PAGE);
	finish_boot();
	oracle_watch(true);
	secret = alloc_secret_page();

	report_repeated_fault(user_call_address, VSYSCALL_TIME, PF_USER | PF_FETCH, "a vsyscall");
	report_repeated_fault(user_read_word, (u64)secret, PF_USER | PF_PROTECTION,
			      "a read of the direct map");
	report_hidden_address(secret, "the page that was read");

	*page = 1;
	map_page(VSYSCALL_PAGE, page, USER_DATA);
	report(call_user(user_read_word, VSYSCALL_PAGE) == 1,
	       "the vsyscall page can be mapped later");
	report_checked_returns();
}

// SPDX-License-Identifier: GPL-2.0
/*
 * Deleting a memslot frees the EPT roots of both views. A freed page is eventually
 * reused as an EPT root, and the emulator aborts if its stale translations are used.
 */
#include "kernel.h"

#define ITERATION_COUNT		100

void test_main(void)
{
	u64 pass_count = 0, fault_count, flush_count, *secret;

	finish_boot();
	oracle_watch(true);
	secret = alloc_secret_page();

	fault_count = read_stat("pf_taken");
	flush_count = read_stat("remote_tlb_flush_requests");
	for (int i = 0; i < ITERATION_COUNT; i++) {
		recreate_memslot();
		pass_count += call_user(user_run_system_calls, 2) == 2 &&
			is_leaked(secret) == is_control_run;
	}
	fault_count = read_stat("pf_taken") - fault_count;
	flush_count = read_stat("remote_tlb_flush_requests") - flush_count;
	report(flush_count < ITERATION_COUNT / 10,
	       "remote TLB flushes are too rare to mask stale mappings (%lu)", flush_count);
	report(fault_count >= ITERATION_COUNT,
	       "KVM repopulates the EPT in each iteration (%lu faults)", fault_count);
	report(pass_count == ITERATION_COUNT, "the guest runs on each new pair of EPT roots (%lu)",
	       pass_count);

	secret = alloc_secret_page();
	recreate_memslot();
	map_page(VMALLOC_BASE, secret, KERNEL_DATA);
	report_hidden_address((void *)VMALLOC_BASE,
			      "a page under a table that is linked afterwards");

	report_stat("epti_repairs", 0);
	report_checked_returns();
	report_protected_state();
}

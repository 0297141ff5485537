// SPDX-License-Identifier: GPL-2.0
/* A vCPU that starts, or that needs the unpatched text, does not slow the other vCPU. */
#include "kernel.h"

#define CALL_COUNT	200
#define DELAY_MS	20

static u64 has_started, may_read_text, has_read_text;

static void run_second_cpu(void)
{
	finish_boot();
	call_user(user_run_system_calls, 1);
	WRITE_ONCE(has_started, true);
	wait_until_set(&may_read_text);

	/* Read patched text continuously, as a reader of /proc/kcore can. */
	WRITE_ONCE(has_read_text, READ_ONCE(*sysret_site));
	asm volatile("1: movb (%0), %%al; jmp 1b" : : "D"(sysret_site) : "rax");
}

static void report_fast_system_calls(const char *description)
{
	u64 exit_count = read_stat("epti_exits");

	call_user(user_run_system_calls, CALL_COUNT);
	report_few_exits(exit_count, CALL_COUNT, description);
}

void test_main(void)
{
	u64 sequence;

	finish_boot();
	oracle_watch(true);
	call_user(user_run_system_calls, CALL_COUNT);

	sequence = read_stat("epti_sequence");
	start_second_cpu(run_second_cpu);
	wait_until_set(&has_started);
	report(read_stat("epti_sequence") == sequence, "the start of a vCPU restarts no detection");
	report_fast_system_calls("system calls beside a new vCPU");

	WRITE_ONCE(may_read_text, true);
	wait_until_set(&has_read_text);
	report_stat("epti_bypasses", !is_control_run);
	sleep_ms(DELAY_MS);
	report_fast_system_calls("system calls beside a read of patched text");

	report_hidden_address(alloc_secret_page(), "a kernel page");
	report_checked_returns();
	report_protected_state();
}

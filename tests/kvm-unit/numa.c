// SPDX-License-Identifier: GPL-2.0
/*
 * Both vCPUs use the fast path, however far apart their GS bases are. With the argument
 * "no-gs-copy", the stubs cannot distinguish the vCPUs, and only one vCPU uses the fast path.
 */
#include "probes.h"

#define CALL_COUNT		200
#define STABILITY_CHECK_MS	1500

static u64 may_run, has_run, second_cpu_result;

static void run_second_cpu(void)
{
	for (;;) {
		wait_until_set(&may_run);
		WRITE_ONCE(may_run, false);
		second_cpu_result = call_user(user_run_system_calls, CALL_COUNT);
		WRITE_ONCE(has_run, true);
	}
}

static u64 run_calls_on_second_cpu(void)
{
	WRITE_ONCE(has_run, false);
	WRITE_ONCE(may_run, true);
	wait_until_set(&has_run);
	return second_cpu_result;
}

static void report_one_slow_vcpu(void)
{
	u64 sequence = read_stat("epti_sequence");

	report_stat("epti_state", KVM_EPTI_STATE_PROTECTED_SLOW);
	report_stat("epti_reason", KVM_EPTI_REASON_UNFAMILIAR_KERNEL);
	sleep_ms(STABILITY_CHECK_MS);
	call_user(user_run_system_calls, 1);
	report(run_calls_on_second_cpu() == CALL_COUNT, "the second vCPU makes system calls");
	report(read_stat("epti_sequence") == sequence, "the state does not change");
}

void test_main(void)
{
	bool has_gs_copy = !has_argument("no-gs-copy");
	u64 pass_count = 0, exit_count;

	boot_on_two_nodes(has_argument("near") ? 400UL << 30 : 4UL << 40, has_gs_copy,
			  run_second_cpu);
	oracle_watch(true);
	call_user(user_run_system_calls, 1);
	run_calls_on_second_cpu();

	exit_count = read_stat("epti_exits");
	report(call_user(user_run_system_calls, CALL_COUNT) == CALL_COUNT, "system calls work");
	report_few_exits(exit_count, CALL_COUNT, "system calls on the first node");

	for (int i = 0; i < PROBE_COUNT; i++)
		pass_count += run_probe(&probes[i], 0, 0);
	report(pass_count == PROBE_COUNT, "every kernel entry path preserves the registers");
	report_hidden_address(alloc_secret_page(), "a kernel page");
	report_checked_returns();

	if (!has_gs_copy && !has_argument("near") && !is_control_run) {
		report_one_slow_vcpu();
		return;
	}

	exit_count = read_stat("epti_exits");
	report(run_calls_on_second_cpu() == CALL_COUNT, "the second vCPU makes system calls");
	report_few_exits(exit_count, CALL_COUNT, "system calls on the second node");
	report_protected_state();
}

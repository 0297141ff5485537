// SPDX-License-Identifier: GPL-2.0
/*
 * Invariant 4: an NMI, a #DB or a VM stop at any instruction of a round trip through
 * the kernel reports a RIP in the guest's own code. With the argument "sample", only
 * every SAMPLE_INTERVAL-th instruction outside the stubs is tested. With "groups", each
 * exit stub is reached through a dispatcher. With "kpti", the stubs only add a VERW. With
 * "sysexit", the only round trip is one that ends in SYSEXIT.
 */
#include "probes.h"

#define MAX_STEPS	1000
#define MAX_ATTEMPTS	8
#define WARM_UP_COUNT	3
#define SAMPLE_INTERVAL	16
#define CPUID_MD_CLEAR	BIT(10)

static const char error_wrong_instruction[] = "the event did not arrive at the target instruction";
static const char error_debug_trap_lost[] = "the #DB was lost in a stub";
static struct frame observed_frame;
static u64 event_count;

static bool is_within(u64 address, const void *start, const void *end)
{
	return address >= (u64)start && address <= (u64)end;
}

static bool is_guest_code(u64 address)
{
	return is_within(address, text_start, text_end) ||
	       is_within(address, (void *)USER_BASE, user_text_end);
}

static bool is_guest_stack(u64 address)
{
	return is_within(address, &cpus[0], &cpus[1]) ||
	       is_within(address, user_text_end, user_end);
}

static void record_event(struct frame *frame)
{
	observed_frame = *frame;
	WRITE_ONCE(event_count, event_count + 1);
}

/* Triggers @action after @step_count instructions of @probe. Returns an error message, or NULL. */
static const char *interrupt_probe(const struct probe *probe, enum oracle_action action,
				   u64 step_count, u64 *rip)
{
	struct oracle_event event;
	bool probe_passed;

	/* After a stop, QEMU reloads the vCPU's state, and EPTI rebuilds its shadow state. */
	for (int i = 0; i < WARM_UP_COUNT; i++)
		run_probe(probe, 0, 0);

	WRITE_ONCE(event_count, 0);
	if (action == ORACLE_HOLD_FOR_EVENT)
		schedule_nmi();
	if (action == ORACLE_HOLD_FOR_HOST)
		send_request("stop");
	probe_passed = run_probe(probe, action, step_count);
	if (action == ORACLE_HOLD_FOR_HOST)
		read_response();
	while (action == ORACLE_HOLD_FOR_EVENT && !READ_ONCE(event_count))
		;
	event = oracle_disarm();
	*rip = event.rip;

	if (!probe_passed)
		return "the probe's registers or frame are invalid";
	if (!event.rip || (action == ORACLE_HOLD_FOR_HOST && !event.host_reply))
		return error_wrong_instruction;
	if (action == ORACLE_HOLD_FOR_HOST) {
		observed_frame.ip = event.host_reply;
		return is_guest_code(observed_frame.ip) ? 0 : "the VMM read a non-guest RIP";
	}
	if (action == ORACLE_DEBUG_TRAP && !event_count && !is_guest_code(event.rip))
		return error_debug_trap_lost;
	if (event_count != 1)
		return "event_count is not 1";
	if (!is_guest_code(observed_frame.ip) || !is_guest_stack(observed_frame.sp))
		return "the frame's RIP or RSP is not a guest address";
	if (action == ORACLE_HOLD_FOR_EVENT && !(observed_frame.cs & 3) &&
	    (observed_frame.flags & RFLAGS_IF))
		return "interrupts are enabled in kernel mode";
	return 0;
}

/*
 * Returns the address of the instruction that follows @step_count instructions. Any VM exit
 * moves the vCPU out of a stub, which shortens the path, so two consecutive runs must
 * return the same RIP.
 */
static u64 find_instruction(const struct probe *probe, u64 step_count)
{
	u64 rip = 0, previous_rip;

	for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
		previous_rip = rip;
		interrupt_probe(probe, ORACLE_DEBUG_TRAP, step_count, &rip);
		if (rip == previous_rip)
			break;
	}
	return rip;
}

static void test_each_instruction(const struct probe *probe, enum oracle_action action,
				  const char *event_name)
{
	u64 step_count, target_rip = 0, rip = 0, stub_instruction_count = 0;
	bool kernel_entered = false;
	const char *error = 0;

	for (step_count = 0; step_count < MAX_STEPS && target_rip != (u64)probe_end && !error;
	     step_count++) {
		target_rip = find_instruction(probe, step_count);
		kernel_entered |= is_within(target_rip, text_start, text_end);
		if (has_argument("sample") && step_count % SAMPLE_INTERVAL &&
		    is_guest_code(target_rip))
			continue;

		/* Retry if the event arrives too early, or after an unrelated VM exit. */
		error = error_wrong_instruction;
		for (int attempt = 0; attempt < MAX_ATTEMPTS && error == error_wrong_instruction;
		     attempt++) {
			error = interrupt_probe(probe, action, step_count, &rip);
			/* EPTI rolls an exit stub back, after which a real #DB would recur. */
			if (error == error_debug_trap_lost && kernel_entered)
				error = 0;
			if (!error && rip != target_rip)
				error = error_wrong_instruction;
		}
		stub_instruction_count += !is_guest_code(target_rip);
	}
	if (error)
		print_line("%s: injected at RIP %lx, observed at RIP %lx with RSP %lx", error, rip,
			   observed_frame.ip, observed_frame.sp);
	report(!error && step_count < MAX_STEPS, "%s at each of the %lu instructions of %s",
	       event_name, step_count, probe->name);
	report((stub_instruction_count > 0) == are_trampolines_expected(),
	       "%lu instructions are in stubs", stub_instruction_count);
}

static void test_each_probe(enum oracle_action action, const char *event_name)
{
	for (const struct probe *probe = probes; probe < probes + PROBE_COUNT; probe++) {
		/* The other probes use the same kind of stub as INT 0x80, or none. */
		if (probe->vector == SYSCALL_VECTOR || probe->vector == SYSENTER_VECTOR ||
		    probe->vector == INT80_VECTOR || probe->vector == PF_VECTOR)
			test_each_instruction(probe, action, event_name);
	}
}

static void report_buffer_clearing(void)
{
	if (!(cpuid(7).dx & CPUID_MD_CLEAR) || !are_trampolines_expected())
		print_line("SKIP: these stubs have no VERW");
	else
		report(oracle_count(ORACLE_CLEARS) && !oracle_count(ORACLE_UNCLEARED),
		       "every return to user mode executes a VERW");
}

static void halt_forever(void)
{
	for (;;)
		asm volatile("hlt");
}

void test_main(void)
{
	enum oracle_action action = ORACLE_DEBUG_TRAP;
	const char *event_name = "a #DB";

	if (has_argument("groups"))
		boot_on_two_nodes(4UL << 40, true, halt_forever);
	else if (has_argument("kpti"))
		boot_without_direct_map(reloading_syscall_entry);
	else
		finish_boot();
	if (has_argument("sysexit"))
		wrmsr(MSR_SYSENTER_EIP, (u64)probe_sysexit_entry);
	handlers[DB_VECTOR] = record_event;
	if (has_argument("nmi")) {
		action = ORACLE_HOLD_FOR_EVENT;
		event_name = "an NMI";
		route_pit_to_nmi(record_event);
	} else if (has_argument("stop")) {
		action = ORACLE_HOLD_FOR_HOST;
		event_name = "a stop";
	}

	oracle_watch(true);
	if (has_argument("sysexit"))
		test_each_instruction(&sysexit_probe, action, event_name);
	else
		test_each_probe(action, event_name);
	/* vmlinux increments this statistic, at the struct offset that it was built with. */
	if (action == ORACLE_HOLD_FOR_HOST)
		report(read_stat("signal_exits"), "the stops are counted as signal_exits");
	if (has_argument("kpti")) {
		report_kpti_state();
		return;
	}
	report_buffer_clearing();
	report_checked_returns();
	report_protected_state();
}

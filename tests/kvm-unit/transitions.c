// SPDX-License-Identifier: GPL-2.0
/* Invariant 3: every kernel entry and exit path works, patched or not. */
#include "probes.h"
#include "snippets.h"

#define ITERATION_COUNT		200

static __user_text u64 user_execute_sysenter(u64 value)
{
	asm volatile("mov %%rsp, %%rcx; lea 1f(%%rip), %%rdx; sysenter; 1:"
		     : "+a"(value) : : "rcx", "rdx", "memory");
	return value;
}

static __user_text u64 user_single_step(u64 unused)
{
	asm volatile("pushf; orl %0, (%%rsp); popf" : : "i"(RFLAGS_TF));
	call_kernel(return_argument, 0);
	asm volatile("nop; pushf; andl %0, (%%rsp); popf" : : "i"(~(int)RFLAGS_TF));
	return 0;
}

/* The #DB of a MOV SS is delayed by one instruction, so it is delivered in the kernel. */
static __user_data uint16_t watchpoint_selector = USER_DS;

static __user_text u64 user_execute_mov_ss_syscall(u64 value)
{
	asm volatile("mov %1, %%ss; syscall" : "=a"(value)
		     : "m"(watchpoint_selector), "D"(return_argument), "S"(value) : "rcx", "r11");
	return value;
}

static u64 user_trap_count, kernel_trap_count, last_kernel_trap_rip;

/* Sets a read/write watchpoint on @address. The next #DB clears it. */
static void set_watchpoint(const void *address)
{
	const u64 dr0_on_reads_and_writes = 0x30001;

	asm volatile("mov %0, %%dr0; mov %1, %%dr7"
		     : : "r"(address), "r"(dr0_on_reads_and_writes));
}

static void count_trap(struct frame *frame)
{
	asm volatile("mov %0, %%dr7" : : "r"(0UL));
	if (frame->cs & 3) {
		user_trap_count++;
	} else {
		kernel_trap_count++;
		last_kernel_trap_rip = frame->ip;
	}
}

/* The kernel steps through its own exit, as a kernel debugger would. */
static const char *step_target;
static u64 steps_at_target, steps_outside_text;

static void count_step(struct frame *frame)
{
	if (frame->cs & 3)
		return;
	steps_at_target += frame->ip == (u64)step_target;
	steps_outside_text += frame->ip < (u64)text_start || frame->ip >= (u64)text_end;
}

static u64 enable_single_step(u64 unused)
{
	asm volatile("pushf; orl %0, (%%rsp); popf" : : "i"(RFLAGS_TF));
	return 0;
}

static void step_after_event(struct frame *frame)
{
	enable_single_step(0);
}

static void set_frame_watchpoint(struct frame *frame)
{
	set_watchpoint(&frame->ip);
}

static __user_text u64 user_step_system_call(u64 unused)
{
	return call_kernel(enable_single_step, 0);
}

static __user_text u64 user_execute_int3(u64 unused)
{
	asm volatile("int3");
	return 0;
}

static void increment_ax(struct frame *frame)
{
	frame->ax++;
}

static void test_probe(const struct probe *probe)
{
	u64 pass_count = 0, exit_count;

	/* The first iterations populate the views and let EPTI find the exit sites. */
	for (int i = 0; i < ITERATION_COUNT / 10; i++)
		pass_count += run_probe(probe, 0, 0);
	exit_count = read_stat("epti_exits");
	for (int i = ITERATION_COUNT / 10; i < ITERATION_COUNT; i++)
		pass_count += run_probe(probe, 0, 0);
	exit_count = read_stat("epti_exits") - exit_count;

	report(pass_count == ITERATION_COUNT, "%s preserves all registers", probe->name);
	if (is_control_run || are_trampolines_expected())
		report(exit_count < ITERATION_COUNT / 10, "%s needs no VM exit (%lu)", probe->name,
		       exit_count);
	else
		report(exit_count >= ITERATION_COUNT, "%s takes the trap path (%lu)", probe->name,
		       exit_count);
}

static void test_sysenter(void)
{
	wrmsr(MSR_SYSENTER_EIP, (u64)sysenter_entry);
	report(call_user(user_execute_sysenter, 1) == 2, "SYSENTER and SYSEXIT");
}

static void test_compatibility_mode(void)
{
	struct frame frame = make_user_frame(0, 0);
	const struct user_result *user_result;

	frame.cs = USER32_CS;
	frame.ip = (u64)user_compat_code;
	handlers[INT80_VECTOR] = increment_ax;
	user_result = run_frame(&frame);
	report(user_result->vector == UD_VECTOR && user_result->frame.ax == 2 &&
	       user_result->frame.cs == USER32_CS, "INT 0x80 from 32-bit code");
}

static void test_debug_traps(void)
{
	handlers[DB_VECTOR] = count_trap;
	call_user(user_single_step, 0);
	report(user_trap_count >= 4 && !kernel_trap_count,
	       "single-stepping skips the kernel (%lu, %lu)", user_trap_count, kernel_trap_count);

	set_watchpoint(&watchpoint_selector);
	report(call_user(user_execute_mov_ss_syscall, 7) == 7, "SYSCALL after MOV SS");
	report(kernel_trap_count == 1 && last_kernel_trap_rip == (u64)syscall_entry,
	       "the #DB is at syscall_entry (count %lu, RIP %lx)", kernel_trap_count,
	       last_kernel_trap_rip);

	user_trap_count = 0;
	handlers[BP_VECTOR] = set_frame_watchpoint;
	call_user(user_execute_int3, 0);
	report(user_trap_count == 1 && kernel_trap_count == 1,
	       "a watchpoint on the IRET frame traps in user mode (%lu, %lu)", user_trap_count,
	       kernel_trap_count - 1);
}

static void test_stepped_exit(function_t user_code, const char *instruction, const char *name)
{
	handlers[DB_VECTOR] = count_step;
	handlers[BP_VECTOR] = step_after_event;
	step_target = instruction;
	steps_at_target = 0;
	call_user(user_code, 0);
	report(steps_at_target == 1 && !steps_outside_text,
	       "the kernel steps to its own %s (%lu, %lu)", name, steps_at_target,
	       steps_outside_text);
}

static __user_text u64 user_return_after_swapgs(u64 value)
{
	call_kernel(return_after_swapgs, 0);
	return value;
}

/* Jumps into a patched site, like the return from an NMI that arrived before the patch. */
static void test_jump_into_patch(void)
{
	u64 bypass_count;

	call_user(user_run_system_calls, 10);
	bypass_count = read_stat("epti_bypasses");
	report(call_user(user_return_after_swapgs, 5) == 5, "a jump to the SYSRET itself works");
	bypass_count = read_stat("epti_bypasses") - bypass_count;
	report(!!bypass_count == are_trampolines_expected(), "the jump causes %lu bypasses",
	       bypass_count);
}

void test_main(void)
{
	finish_boot();
	oracle_watch(true);
	for (int i = 0; i < PROBE_COUNT; i++)
		test_probe(&probes[i]);
	test_compatibility_mode();
	test_jump_into_patch();
	test_debug_traps();
	test_stepped_exit(user_step_system_call, sysret_site + SWAPGS_LENGTH, "SYSRET");
	test_stepped_exit(user_execute_int3, iret_site, "IRET");
	test_sysenter();
	report_checked_returns();
	report_protected_state();
}

// SPDX-License-Identifier: GPL-2.0
/* A faulting IRET is reported at the guest's own IRET, as Linux's exception fixups require. */
#include "kernel.h"

static struct frame iret_frame;

static void handle_fault(struct frame *frame)
{
	copy_memory(&iret_frame.ip, (void *)frame->sp, 5 * sizeof(u64));
	leave_user(frame);
}

static void report_fault(struct frame frame, u64 vector, u64 error_code, const char *description)
{
	const struct frame *fault;

	frame.cx = SECRET;
	frame.dx = ~SECRET;
	fault = &run_frame(&frame)->frame;
	report(fault->vector == vector && fault->error_code == error_code,
	       "%s faults (vector %lu, error %lx)", description, fault->vector, fault->error_code);
	report(fault->ip == (u64)iret_site && fault->cs == KERNEL_CS &&
	       fault->sp == cpus[0].stack_top - 5 * sizeof(u64),
	       "the fault is at the guest's IRET (RIP %lx, RSP %lx)", fault->ip, fault->sp);
	report(iret_frame.ip == frame.ip && iret_frame.cs == frame.cs &&
	       iret_frame.ss == frame.ss && fault->ax == frame.ax &&
	       fault->cx == frame.cx && fault->dx == frame.dx,
	       "the IRET frame and registers are preserved");
	report(call_user(user_run_system_calls, 10) == 10, "later system calls succeed");
}

void test_main(void)
{
	const u64 present_bit = BIT(47), selector = TEST_SELECTOR;
	struct frame valid_frame, invalid_frame;

	finish_boot();
	oracle_watch(true);
	call_user(user_run_system_calls, 100);
	handlers[GP_VECTOR] = handle_fault;
	handlers[NP_VECTOR] = handle_fault;
	valid_frame = make_user_frame(user_run_system_calls, 1);

	invalid_frame = valid_frame;
	invalid_frame.cs = USER_DS;
	report_fault(invalid_frame, GP_VECTOR, USER_DS & ~3, "a data segment in CS");

	invalid_frame = valid_frame;
	invalid_frame.ss = USER_CS;
	report_fault(invalid_frame, GP_VECTOR, USER_CS & ~3, "a code segment in SS");

	invalid_frame = valid_frame;
	invalid_frame.ip = BIT(47);
	report_fault(invalid_frame, GP_VECTOR, 0, "a non-canonical RIP");

	invalid_frame = valid_frame;
	invalid_frame.cs = selector | 3;
	cpus[0].gdt[selector / 8] = cpus[0].gdt[USER_CS / 8] & ~present_bit;
	report_fault(invalid_frame, NP_VECTOR, selector, "a not-present CS");

	invalid_frame = valid_frame;
	invalid_frame.ss = 0x7;
	report_fault(invalid_frame, GP_VECTOR, 0x4, "an SS in a missing LDT");

	report_checked_returns();
	report_protected_state();
}

// SPDX-License-Identifier: GPL-2.0
/* A VM exit in the middle of a transition neither loses nor repeats an event. */
#include "kernel.h"

#define DR7_EXECUTE_DR0	1UL
#define MAX_HITS	10

static __user_data u64 nmi_count;
static u64 kernel_nmi_count;

static __user_text u64 user_wait_for_nmis(u64 count)
{
	while (READ_ONCE(nmi_count) < count)
		;
	return 0;
}

/* On the first NMI, makes a second one pending, and forces an EPT violation in the IRET. */
static void raise_second_nmi(struct frame *frame)
{
	kernel_nmi_count += !(frame->cs & 3);
	if (++nmi_count > 1)
		return;
	wrmsr(MSR_APIC_ICR, APIC_NMI);
	recreate_memslot();
}

static void test_nmi_blocking(void)
{
	route_pit_to_nmi(raise_second_nmi);
	schedule_nmi();
	call_user(user_wait_for_nmis, 2);
	report(nmi_count == 2 && !kernel_nmi_count,
	       "NMIs stay blocked until IRET completes (%lu, %lu)", nmi_count, kernel_nmi_count);
}

static const char *breakpoint;
static u64 hit_count, resume_flags;

static void count_hit(struct frame *frame)
{
	frame->flags &= ~RFLAGS_TF;
	if (frame->ip == (u64)breakpoint)
		frame->flags |= RFLAGS_RF | (++hit_count < MAX_HITS ? resume_flags : 0);
}

static void set_breakpoint(const char *address, u64 dr7)
{
	breakpoint = address;
	asm volatile("mov %0, %%dr0; mov %1, %%dr7" : : "r"(address), "r"(dr7));
}

static void report_breakpoint_hits(const char *address, u64 flags, u64 expected_count,
				   const char *description)
{
	hit_count = 0;
	resume_flags = flags;
	set_breakpoint(address, DR7_EXECUTE_DR0);
	call_user(user_run_system_calls, 1);
	set_breakpoint(0, 0);
	report(hit_count == expected_count, "a breakpoint %s (%lu)", description, hit_count);
}

static void test_breakpoints(void)
{
	handlers[DB_VECTOR] = count_hit;
	report_breakpoint_hits(sysret_site, RFLAGS_TF, 1, "on an exit can be stepped over");

	/* Force an EPT violation on the stub. User code ends with a second system call. */
	call_user(user_run_system_calls, 10);
	recreate_memslot();
	report_breakpoint_hits(syscall_entry, 0, 2, "on the entry triggers at each system call");
}

void test_main(void)
{
	finish_boot();
	oracle_watch(true);
	call_user(user_run_system_calls, 10);
	test_breakpoints();
	test_nmi_blocking();
	report_checked_returns();
	report_protected_state();
}

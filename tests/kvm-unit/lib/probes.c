// SPDX-License-Identifier: GPL-2.0
#include <stddef.h>

#include "probes.h"

#define REGISTER_COUNT		(offsetof(struct frame, vector) / 8)
#define UNMAPPED_ADDRESS	0x123456789000UL

u64 probe_syscall(u64 unused), probe_sysenter(u64 unused), probe_int80(u64 unused),
	probe_int3(u64 unused), probe_ud2(u64 unused), probe_page_fault(u64 unused),
	probe_interrupt(u64 unused), probe_sysretl(u64 unused);

const struct probe probes[PROBE_COUNT] = {
	{ "SYSCALL", probe_syscall, SYSCALL_VECTOR },
	{ "SYSCALL and a 32-bit SYSRET", probe_sysretl, SYSCALL_VECTOR },
	{ "SYSENTER", probe_sysenter, SYSENTER_VECTOR },
	{ "INT 0x80", probe_int80, INT80_VECTOR },
	{ "#PF", probe_page_fault, PF_VECTOR, 2 },
	{ "#UD", probe_ud2, UD_VECTOR, 2 },
	{ "INT3", probe_int3, BP_VECTOR },
	{ "an interrupt", probe_interrupt, TIMER_VECTOR },
};

const struct probe sysexit_probe = { "SYSENTER and SYSEXIT", probe_sysenter, SYSENTER_VECTOR };

__user_data struct frame probe_before, probe_after;
__user_data u64 probe_action, probe_steps, probe_entries;

static const struct probe *current_probe;
static bool frame_is_valid;

static u64 count_system_call(u64 argument)
{
	if (current_probe->code == probe_sysretl)
		((struct frame *)cpus[0].stack_top - 1)->cs = USER32_CS;
	frame_is_valid = argument == probe_before.si;
	probe_entries++;
	return probe_before.ax;
}

/* RF can have either value at an interrupt: a VM exit sets it to retry an instruction. */
static bool is_resume_flag_valid(const struct frame *frame)
{
	return frame->vector == TIMER_VECTOR ||
	       !(frame->flags & RFLAGS_RF) == !current_probe->length;
}

static void count_event(struct frame *frame)
{
	frame_is_valid = frame->cs == USER_CS && frame->ss == USER_DS &&
			 (frame->flags & RFLAGS_IF) && is_resume_flag_valid(frame) &&
			 (u64)(frame + 1) == cpus[0].stack_top &&
			 (frame->vector != PF_VECTOR || read_cr(2) == UNMAPPED_ADDRESS);
	probe_entries++;
	frame->ip += current_probe->length;
	if (frame->vector == TIMER_VECTOR)
		wrmsr(MSR_APIC_EOI, 0);
}

static bool are_registers_preserved(const struct probe *probe)
{
	if (probe->vector == SYSCALL_VECTOR) {
		probe_after.cx = probe_before.cx;
		probe_after.r11 = probe_before.r11;
	}
	for (u64 i = 0; i < REGISTER_COUNT; i++)
		if (((u64 *)&probe_before)[i] != ((u64 *)&probe_after)[i])
			return false;
	return true;
}

bool run_probe(const struct probe *probe, enum oracle_action action, u64 step_count)
{
	bool flags_and_stack_preserved;

	for (u64 i = 0; i < REGISTER_COUNT; i++)
		((u64 *)&probe_before)[i] = 0x0101010101010101 * (i + 1) + step_count;
	probe_before.ax = UNMAPPED_ADDRESS;
	probe_before.di = (u64)count_system_call;
	probe_action = action;
	probe_steps = step_count;
	probe_entries = 0;
	current_probe = probe;
	frame_is_valid = probe == &sysexit_probe;

	if (probe->vector != SYSCALL_VECTOR)
		handlers[probe->vector] = count_event;
	if (probe->vector == TIMER_VECTOR)
		start_timer(1);
	flags_and_stack_preserved = call_user(probe->code, 0);
	if (probe->vector != SYSCALL_VECTOR)
		handlers[probe->vector] = NULL;

	return flags_and_stack_preserved && probe_entries == 1 && frame_is_valid &&
	       are_registers_preserved(probe);
}

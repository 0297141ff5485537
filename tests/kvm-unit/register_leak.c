// SPDX-License-Identifier: GPL-2.0
/* No register value of a process remains in a page that another process can read. */
#include "kernel.h"

#define MAX_PAGES	32
#define WARM_UP_COUNT	8
#define MARKER		0x5ec2e70000000000UL
#define MARKER_MASK	0xffffff0000000000UL

/* The entry area and its alias with EPTI, or the kernel stack in the control run */
static u64 entry_area_pages[MAX_PAGES], page_count;
static u64 kernel_leak_count;

static u64 count_words(u64 value, u64 mask)
{
	u64 count = 0;

	for (u64 i = 0; i < page_count; i++) {
		for (u64 *word = (u64 *)entry_area_pages[i];
		     word < (u64 *)(entry_area_pages[i] + PAGE_SIZE); word++)
			count += (READ_ONCE(*word) & mask) == value;
	}
	return count;
}

static void find_entry_areas(void)
{
	u64 addresses[MAX_PAGES], count = scan_upper_half(addresses, MAX_PAGES);

	for (u64 i = 0; i < count && !is_control_run; i++) {
		send_request("listed translates 0x%lx slot", addresses[i]);
		if (read_response())
			entry_area_pages[page_count++] = addresses[i];
	}
	if (is_control_run)
		entry_area_pages[page_count++] = cpus[0].stack_top - PAGE_SIZE;
	report(page_count, "%lu pages contain saved registers", page_count);
}

/* Counts the values that a process on another vCPU could read during this kernel entry. */
static void inspect_event(struct frame *frame)
{
	kernel_leak_count = count_words(MARKER, MARKER_MASK) + count_words(frame->ip, ~0UL) +
			  count_words(frame->sp, ~0UL);
	if (frame->vector == PF_VECTOR)
		frame->ip += 3;
}

static u64 inspect_system_call(u64 unused)
{
	inspect_event((struct frame *)cpus[0].stack_top - 1);
	return MARKER;
}

/* Returns the number of markers in @page that user mode can read. */
static inline u64 count_leaked_markers(u64 page)
{
	u64 count = 0;

	for (u64 offset = 0; offset < PAGE_SIZE; offset += sizeof(u64))
		count += (oracle_read(page + offset).value & MARKER_MASK) == MARKER;
	return count;
}

static __user_text u64 user_execute_syscall(u64 page)
{
	u64 rax = MARKER + 1;

	asm volatile("syscall" : "+a"(rax) : "D"(inspect_system_call) : "rcx", "r11", "memory");
	return count_leaked_markers(page);
}

static __user_text u64 user_raise_interrupt(u64 page)
{
	asm volatile("int $0x80" : : "a"(MARKER + 2), "c"(MARKER + 3) : "memory");
	return count_leaked_markers(page);
}

static __user_text u64 user_raise_page_fault(u64 page)
{
	asm volatile("movq %%rax, (%%rdx)" : : "a"(MARKER + 4), "c"(MARKER + 5), "d"(0) : "memory");
	return count_leaked_markers(page);
}

static void test_transition(function_t transition, const char *name)
{
	u64 user_leak_count, exit_count;

	/* KVM clears the entry area when it moves a vCPU out of a stub, so warm up first. */
	for (int i = 0; i < WARM_UP_COUNT; i++)
		call_user(transition, entry_area_pages[0]);
	exit_count = read_stat("epti_exits");
	user_leak_count = call_user(transition, entry_area_pages[0]);
	report(read_stat("epti_exits") == exit_count, "%s takes the fast path", name);
	report(!!kernel_leak_count == is_control_run,
	       "%lu register values are readable after the entry", kernel_leak_count);
	report(!!user_leak_count == is_control_run,
	       "%lu register values are readable after the exit", user_leak_count);
}

void test_main(void)
{
	finish_boot();
	handlers[INT80_VECTOR] = inspect_event;
	handlers[PF_VECTOR] = inspect_event;
	call_user(user_run_system_calls, 10);
	find_entry_areas();

	test_transition(user_execute_syscall, "SYSCALL");
	test_transition(user_raise_interrupt, "INT 0x80");
	test_transition(user_raise_page_fault, "#PF");
	report_protected_state();
}

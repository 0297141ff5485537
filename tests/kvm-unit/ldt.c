// SPDX-License-Identifier: GPL-2.0
/* An LDT causes no VM exit in steady state, and a change of LDT rarely flushes the TLBs. */
#include "kernel.h"

#define LDT_ENTRY_COUNT		8192
#define FIRST_SELECTOR		0x07
#define CODE_SELECTOR		0x0f
#define STACK32_SELECTOR	0x17
#define STACK16_SELECTOR	0x1f
#define DESCRIPTOR_32BIT	BIT(54)
#define LAST_SELECTOR		0xffff
#define OPERATION_COUNT		200
#define MAX_EXPOSED_PAGES	64

/* After it write-tracks an LDT, EPTI waits 50 ms for each of its frames. */
#define TRACK_DELAY_MS		1000

static u64 make_data_descriptor(u64 limit)
{
	return 0x0040f30000000000 | limit;
}

static __user_text u64 user_get_segment_limit(u64 selector)
{
	u64 limit = 0;

	asm volatile("lsl %k1, %k0" : "+r"(limit) : "r"(selector) : "cc");
	return limit;
}

static __user_text u64 user_load_repeatedly(u64 selector)
{
	for (int i = 0; i < OPERATION_COUNT; i++)
		asm volatile("mov %k0, %%es" : : "r"(selector));
	asm volatile("mov %k0, %%es" : : "r"(0));
	return 0;
}

static __user_text u64 user_interrupt_repeatedly(u64 unused)
{
	u64 selector;

	for (int i = 0; i < OPERATION_COUNT; i++)
		asm volatile("int $0x80" : : : "memory");
	asm volatile("mov %%cs, %k0" : "=r"(selector));
	return selector;
}

static void ignore_event(struct frame *frame)
{
}

/* Maps an LDT of the maximum size, whose frames are not contiguous. */
static u64 *load_large_ldt(void)
{
	u64 *ldt = (u64 *)VMALLOC_BASE;

	for (u64 offset = 0; offset < LDT_ENTRY_COUNT * sizeof(u64); offset += PAGE_SIZE) {
		alloc_page();
		map_page(VMALLOC_BASE + offset, alloc_page(), KERNEL_DATA);
	}
	ldt[CODE_SELECTOR / 8] = cpus[0].gdt[USER_CS / 8];
	ldt[STACK32_SELECTOR / 8] = cpus[0].gdt[USER_DS / 8];
	ldt[STACK16_SELECTOR / 8] = cpus[0].gdt[USER_DS / 8] & ~DESCRIPTOR_32BIT;
	ldt[LAST_SELECTOR / 8] = make_data_descriptor(0x123);
	set_ldt(ldt, LDT_ENTRY_COUNT * sizeof(u64) - 1);
	return ldt;
}

/* Only the guest's own code can hide the upper bits of RSP from a 16-bit stack. */
static void test_stack_segments(void)
{
	struct frame frame = make_user_frame(user_interrupt_repeatedly, 0);
	u64 exit_count = read_stat("epti_exits"), bypass_count;

	frame.ss = STACK32_SELECTOR;
	report(run_frame(&frame)->vector == SYSCALL_VECTOR, "IRET returns to a 32-bit stack");
	report_few_exits(exit_count, OPERATION_COUNT, "returns to a 32-bit stack in the LDT");

	bypass_count = read_stat("epti_bypasses");
	frame.ss = STACK16_SELECTOR;
	report(run_frame(&frame)->vector == SYSCALL_VECTOR, "IRET returns to a 16-bit stack");
	if (are_trampolines_expected())
		report(read_stat("epti_bypasses") - bypass_count > OPERATION_COUNT,
		       "the guest's own code makes each of those returns");
}

static void test_steady_state(void)
{
	struct frame frame = make_user_frame(user_interrupt_repeatedly, 0);
	u64 *ldt = load_large_ldt(), exit_count;

	report(call_user(user_get_segment_limit, LAST_SELECTOR) == 0x123,
	       "the last descriptor is read");
	exit_count = read_stat("epti_exits");
	call_user(user_load_repeatedly, LAST_SELECTOR);
	report_few_exits(exit_count, OPERATION_COUNT, "segment loads");

	handlers[INT80_VECTOR] = ignore_event;
	frame.cs = CODE_SELECTOR;
	set_ldt(ldt, LDT_ENTRY_COUNT * sizeof(u64) - 1);
	exit_count = read_stat("epti_exits");
	report(run_frame(&frame)->value == CODE_SELECTOR, "IRET returns to an LDT segment");
	report_few_exits(exit_count, OPERATION_COUNT, "returns to an LDT segment after LLDT");
	test_stack_segments();

	/* Linux before 4.2 modifies a loaded LDT. */
	ldt[LAST_SELECTOR / 8] = make_data_descriptor(0x456);
	report(call_user(user_get_segment_limit, LAST_SELECTOR) == 0x456,
	       "a write to the LDT takes effect");
	report_page_fault(user_read_word, (u64)ldt, PF_USER | PF_PROTECTION, "a read of the LDT");
}

static bool is_descriptor_readable(u64 descriptor)
{
	u64 pages[MAX_EXPOSED_PAGES], count = scan_upper_half(pages, MAX_EXPOSED_PAGES);

	while (count--) {
		if (call_user(user_leak_word, pages[count]) == descriptor)
			return true;
	}
	return false;
}

static void test_unloaded_ldt(void)
{
	u64 *ldt = alloc_page();

	*ldt = make_data_descriptor(0x789);
	set_ldt(ldt, 7);
	sleep_ms(TRACK_DELAY_MS);
	call_user(user_get_segment_limit, FIRST_SELECTOR);
	report(is_descriptor_readable(*ldt), "the copy of a loaded LDT translates");

	asm volatile("lldt %w0" : : "r"(0) : "memory");
	read_stat("epti_exits");
	report(!is_descriptor_readable(*ldt), "the next VM exit after LLDT clears the copy");
}

static void test_changing_ldts(void)
{
	u64 *ldts[] = { alloc_page(), alloc_page() }, correct_count = 0;
	u64 flush_count = read_stat("remote_tlb_flush_requests");

	for (u64 i = 0; i < OPERATION_COUNT; i++) {
		*ldts[i % 2] = make_data_descriptor(i);
		set_ldt(ldts[i % 2], 7);
		correct_count += call_user(user_get_segment_limit, FIRST_SELECTOR) == i;
	}
	flush_count = read_stat("remote_tlb_flush_requests") - flush_count;
	report(correct_count == OPERATION_COUNT, "each new LDT takes effect");
	report(flush_count < OPERATION_COUNT / 10, "new LDTs cause few remote TLB flushes (%lu)",
	       flush_count);
}

void test_main(void)
{
	finish_boot();
	oracle_watch(true);
	call_user(user_run_system_calls, 1);
	test_steady_state();
	test_changing_ldts();
	if (are_trampolines_expected())
		test_unloaded_ldt();
	report_checked_returns();
	report_protected_state();
}

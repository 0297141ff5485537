// SPDX-License-Identifier: GPL-2.0
/* An instruction that EPTI emulates or single-steps raises the same debug traps as on stock KVM. */
#include <stddef.h>

#include "kernel.h"

#define DR6_CAUSES	0x400f
#define DR6_STEP	BIT(14)
#define DR6_WATCHPOINT	BIT(0)
#define DR6_CLEAR	0xffff0ff0UL
/* DR0, for writes to 8 bytes */
#define DR7_WATCHPOINT	0x90001UL

#define LDT_DATA	0x07
#define UNUSED_INDEX	300

/* QEMU emulates POST_PORT, and KVM emulates PIC_MASK_PORT. */
#define POST_PORT	0x80
#define PIC_MASK_PORT	0xa1

/* Single-steps @instruction, and stores the address of the next instruction in operand 0. */
#define STEP(instruction) "pushf; orl $0x100, (%%rsp); popf;" instruction "; 1: lea 1b(%%rip), %0"

static u64 trap_count, trap_rip, trap_causes;

static void record_trap(struct frame *frame)
{
	u64 dr6;

	asm volatile("mov %%dr6, %0; mov %1, %%dr6" : "=&r"(dr6) : "r"(DR6_CLEAR));
	trap_count++;
	trap_rip = frame->ip;
	trap_causes = dr6 & DR6_CAUSES;
	frame->flags &= ~RFLAGS_TF;
}

static void report_trap(u64 rip, u64 causes, const char *description)
{
	report(trap_count == 1 && trap_rip == rip && trap_causes == causes,
	       "%s traps once on completion (count %lu, RIP offset %lu, DR6 %lx)", description,
	       trap_count, trap_rip - rip, trap_causes);
	trap_count = 0;
}

static __user_text u64 user_step_out(u64 port)
{
	u64 next_rip;

	asm volatile(STEP("outb %%al, %%dx") : "=r"(next_rip) : "a"(0xff), "d"(port) : "memory");
	return next_rip;
}

static __user_text u64 user_step_in(u64 port)
{
	u64 next_rip;

	asm volatile(STEP("inb %%dx, %%al") : "=r"(next_rip) : "d"(port) : "rax", "memory");
	return next_rip;
}

static __user_text u64 user_step_segment_load(u64 selector)
{
	u64 next_rip;

	asm volatile(STEP("mov %k1, %%es") : "=r"(next_rip) : "r"(selector) : "memory");
	return next_rip;
}

static __user_text u64 user_step_read(u64 address)
{
	u64 next_rip;

	asm volatile(STEP("mov (%1), %0") : "=&r"(next_rip) : "r"(address) : "memory");
	return next_rip;
}

static void test_user_instructions(void)
{
	u64 *ldt = alloc_page();

	cpus[0].tss.io_bitmap_offset = offsetof(struct tss, io_bitmap);
	report_trap(call_user(user_step_out, POST_PORT), DR6_STEP, "an OUT to the VMM");
	report_trap(call_user(user_step_out, PIC_MASK_PORT), DR6_STEP, "an OUT to KVM");
	report_trap(call_user(user_step_in, POST_PORT), DR6_STEP, "an IN from the VMM");
	report_trap(call_user(user_step_in, PIC_MASK_PORT), DR6_STEP, "an IN from KVM");

	ldt[LDT_DATA / 8] = cpus[0].gdt[USER_DS / 8];
	set_ldt(ldt, 7);
	report_trap(call_user(user_step_segment_load, LDT_DATA), DR6_STEP, "a load from the LDT");

	map_page(VSYSCALL_PAGE, alloc_page(), USER_DATA);
	report_trap(call_user(user_step_read, VSYSCALL_PAGE), DR6_STEP, "a read of a user page");
}

static void test_table_writes(void)
{
	u64 *entry = &init_pml4[UNUSED_INDEX], write_count = read_stat("epti_table_writes");
	u64 next_rip;

	asm volatile(STEP("movq $0, (%1)") : "=r"(next_rip) : "r"(entry) : "memory");
	report_trap(next_rip, DR6_STEP, "a stepped write to the PML4");

	asm volatile("mov %0, %%dr0; mov %1, %%dr7" : : "r"(entry), "r"(DR7_WATCHPOINT));
	asm volatile("movb $0, 7(%1); 1: lea 1b(%%rip), %0"
		     : "=r"(next_rip) : "r"(entry) : "memory");
	report_trap(next_rip, DR6_WATCHPOINT, "a write to a watchpoint");
	asm volatile(STEP("lock andq $0, (%1)") : "=r"(next_rip) : "r"(entry) : "memory");
	report_trap(next_rip, DR6_STEP | DR6_WATCHPOINT, "a single-stepped write to a watchpoint");

	WRITE_ONCE(entry[1], 0);
	report(!trap_count, "a write next to the watchpoint does not trap");
	asm volatile("mov %0, %%dr7" : : "r"(0UL));
	write_count = read_stat("epti_table_writes") - write_count;
	report(is_control_run ? !write_count : write_count >= 4, "KVM tracked %lu writes",
	       write_count);
}

static void test_intercepts(void)
{
	u64 next_rip, gs_base = (u64)&cpus[0];

	asm volatile(STEP("mov %1, %%cr3") : "=r"(next_rip) : "r"(read_cr(3)) : "memory");
	report_trap(next_rip, DR6_STEP, "a load of CR3");
	asm volatile(STEP("wrmsr") : "=r"(next_rip)
		     : "c"(MSR_GS_BASE), "a"(gs_base), "d"(gs_base >> 32) : "memory");
	report_trap(next_rip, DR6_STEP, "a write of the GS base");
}

void test_main(void)
{
	handlers[DB_VECTOR] = record_trap;
	finish_boot();
	/* CR3 loads cause VM exits until the first process runs. */
	test_intercepts();
	test_user_instructions();
	test_table_writes();
	report_protected_state();
}

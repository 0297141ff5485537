// SPDX-License-Identifier: GPL-2.0
/* The GDT, LDT, IDT and I/O bitmap work in user mode, and expose no adjacent data. */
#include <stddef.h>

#include "kernel.h"

#define LDT_DATA	0x07
#define LDT_CODE	0x0f
#define POST_PORT	0x80

static __user_text u64 user_get_segment_limit(u64 selector)
{
	u64 limit = 0;

	asm volatile("lsl %k1, %k0" : "+r"(limit) : "r"(selector) : "cc");
	return limit;
}

/* KVM's emulator implements none of VERR, LAR and LSL. */
static __user_text u64 user_get_access_rights(u64 selector)
{
	u64 rights = 0;

	asm volatile("verr %w1; jnz 1f; lar %k1, %k0; 1:" : "+r"(rights) : "r"(selector) : "cc");
	return rights >> 8 & 0xff;
}

static __user_text u64 user_load_segment(u64 selector)
{
	asm volatile("mov %k0, %%es; mov %%es, %k0" : "+r"(selector));
	return selector;
}

static __user_text u64 user_get_code_selector(u64 unused)
{
	u64 selector;

	asm volatile("int $0x80; mov %%cs, %k0" : "=r"(selector));
	return selector;
}

static __user_text u64 user_write_port(u64 port)
{
	write_port(port, 0);
	return 0;
}

static __user_text u64 user_get_idt_base(u64 unused)
{
	struct table_pointer idtr;

	asm volatile("sidt %0" : "=m"(idtr));
	return idtr.base;
}

static void ignore_event(struct frame *frame)
{
}

static void return_secret(struct frame *frame)
{
	frame->ax = SECRET;
}

static u64 *load_ldt(u64 data_limit)
{
	u64 *ldt = alloc_page();

	ldt[LDT_DATA / 8] = 0x0040f30000000000 | data_limit;
	ldt[LDT_CODE / 8] = cpus[0].gdt[USER_CS / 8];
	ldt[256] = SECRET;
	set_ldt(ldt, 15);
	return ldt;
}

static void test_ldt(void)
{
	struct frame frame = make_user_frame(user_get_code_selector, 0);
	u64 *ldt = load_ldt(0x111);

	report(call_user(user_get_segment_limit, LDT_DATA) == 0x111, "LSL reads the LDT");
	report(call_user(user_get_access_rights, LDT_DATA) == 0xf3, "VERR and LAR read the LDT");
	report(call_user(user_load_segment, LDT_DATA) == LDT_DATA, "an LDT segment loads");
	report_hidden_address(&ldt[256], "data on the page of the LDT");

	ldt[LDT_DATA / 8] += 0x111;
	report(call_user(user_get_segment_limit, LDT_DATA) == 0x222, "an LDT update takes effect");
	load_ldt(0x333);
	report(call_user(user_get_segment_limit, LDT_DATA) == 0x333, "a new LDT takes effect");

	handlers[INT80_VECTOR] = ignore_event;
	frame.cs = LDT_CODE;
	report(run_frame(&frame)->value == LDT_CODE, "IRET returns to an LDT segment");

	asm volatile("lldt %w0" : : "r"(0) : "memory");
	report(run_user(user_load_segment, LDT_DATA)->vector == GP_VECTOR,
	       "a segment load raises #GP with a null LDTR");
}

static void test_io_bitmap(void)
{
	struct tss *tss = &cpus[0].tss;

	report(run_user(user_write_port, POST_PORT)->vector == GP_VECTOR,
	       "OUT raises #GP without an I/O bitmap");
	tss->io_bitmap_offset = offsetof(struct tss, io_bitmap);
	report(run_user(user_write_port, POST_PORT)->vector == SYSCALL_VECTOR,
	       "the I/O bitmap allows a port");
	tss->io_bitmap[POST_PORT / 8] = 1;
	report(run_user(user_write_port, POST_PORT)->vector == GP_VECTOR,
	       "the I/O bitmap denies a port");
	cpus[0].tss_page_data = SECRET;
	report_hidden_address(&cpus[0].tss_page_data, "data on the page of the bitmap");
}

static void test_idt(void)
{
	const u64 dpl3_bits = 3UL << 45;
	u64 *new_idt = alloc_page();
	struct table_pointer idtr = { PAGE_SIZE - 1, (u64)new_idt };

	report(call_user(user_get_idt_base, 0) == (u64)idt, "SIDT returns the guest's IDT base");
	handlers[INT80_VECTOR] = return_secret;
	copy_memory(new_idt, idt, PAGE_SIZE);

	idt[2 * INT80_VECTOR] &= ~dpl3_bits;
	report(run_user(user_execute_int80, 0)->vector == GP_VECTOR, "a gate update takes effect");
	asm volatile("lidt %0" : : "m"(idtr) : "memory");
	report(call_user(user_execute_int80, 0) == SECRET, "a new IDT takes effect");
}

void test_main(void)
{
	finish_boot();
	oracle_watch(true);
	report(call_user(user_get_segment_limit, USER_DS) == 0xffffffff, "LSL reads the GDT");
	cpus[0].gdt[TEST_SELECTOR / 8] = 0x0040f20000000123;	/* not yet accessed */
	report(call_user(user_load_segment, TEST_SELECTOR | 3) == (TEST_SELECTOR | 3) &&
	       (cpus[0].gdt[TEST_SELECTOR / 8] & BIT(40)), "a load marks a descriptor accessed");
	test_ldt();
	test_io_bitmap();
	test_idt();
	report_checked_returns();
}

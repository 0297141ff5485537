// SPDX-License-Identifier: GPL-2.0
#include <stddef.h>

#include "kernel.h"

#define MSR_APIC_BASE		0x1b
#define MSR_SYSENTER_CS		0x174
#define MSR_SYSENTER_ESP	0x175
#define MSR_APIC_SPURIOUS	0x80f
#define MSR_STAR		0xc0000081
#define MSR_SYSCALL_MASK	0xc0000084

#define APIC_X2APIC_MODE	0xc00
#define APIC_ENABLED		0x1ff
#define APIC_MASKED		BIT(16)
#define APIC_TIMER_KHZ		500000
#define ICR_INIT		0x4500
#define ICR_STARTUP		0x4600

#define TYPE_LDT		0x82
#define TYPE_TSS		0x89

_Static_assert(offsetof(struct cpu, user_rsp) == CPU_USER_RSP, "layout.h");
_Static_assert(offsetof(struct cpu, stack_top) == CPU_STACK_TOP, "layout.h");
_Static_assert(offsetof(struct cpu, gs_copy) == CPU_GS_COPY, "layout.h");

const u64 gdt_template[] = {
	[KERNEL32_CS / 8] = 0x00cf9b000000ffff,
	[KERNEL_CS / 8] = 0x00af9b000000ffff,
	[KERNEL_DS / 8] = 0x00cf93000000ffff,
	[USER32_CS / 8] = 0x00cffb000000ffff,
	[USER_DS / 8] = 0x00cff3000000ffff,
	[USER_CS / 8] = 0x00affb000000ffff,
	[RING_1_CS / 8] = 0x00afbb000000ffff,
};

struct cpu cpus[MAX_CPUS];
u64 idt[512] __aligned(PAGE_SIZE);
void (*handlers[SYSCALL_VECTOR])(struct frame *frame);
u64 *boot_stack_top = cpus[0].main_stack + STACK_WORDS;

static __user_data u64 user_stacks[MAX_CPUS][STACK_WORDS];
static void (*secondary_cpu_main)(void);
static struct cpu *starting_cpu;

static struct cpu *get_current_cpu(void)
{
	struct cpu *cpu;

	asm volatile("mov %%gs:0, %0" : "=r"(cpu));
	return cpu;
}

void set_kernel_stack(u64 *stack_top)
{
	get_current_cpu()->stack_top = (u64)stack_top;
	get_current_cpu()->tss.rsp0 = (u64)stack_top;
	wrmsr(MSR_SYSENTER_ESP, (u64)stack_top);
}

static void set_system_descriptor(int selector, const void *base, u64 limit, u64 type)
{
	u64 *descriptor = &get_current_cpu()->gdt[selector / 8], address = (u64)base;

	descriptor[0] = limit | (address & 0xffffff) << 16 | type << 40 | address >> 24 << 56;
	descriptor[1] = address >> 32;
}

void set_ldt(const u64 *ldt, u64 limit)
{
	set_system_descriptor(LDT_SELECTOR, ldt, limit, TYPE_LDT);
	asm volatile("lldt %w0" : : "r"(LDT_SELECTOR) : "memory");
}

void set_gate(u64 *gate, const void *entry, u64 segment, u64 type, u64 ist)
{
	const u64 address = (u64)entry;

	gate[0] = (address & 0xffff) | segment << 16 | ist << 32 | type << 40 | address >> 16 << 48;
	gate[1] = address >> 32;
}

static void build_idt(void)
{
	for (u64 vector = 0; vector < 256; vector++) {
		u64 ist = vector == DB_VECTOR || vector == NMI_VECTOR ? vector : 0;
		u64 type = vector == BP_VECTOR || vector == INT80_VECTOR ? USER_GATE : KERNEL_GATE;

		set_gate(&idt[2 * vector], vector_entries + vector * VECTOR_ENTRY_SIZE, KERNEL_CS,
			 type, ist);
	}
}

static void init_cpu(struct cpu *cpu)
{
	struct table_pointer gdtr = { sizeof(cpu->gdt) - 1, (u64)cpu->gdt };
	struct table_pointer idtr = { sizeof(idt) - 1, (u64)idt };

	cpu->self = cpu;
	wrmsr(MSR_GS_BASE, (u64)cpu);
	set_kernel_stack(cpu->entry_stack + STACK_WORDS);
	for (int i = 0; i < 2; i++)
		cpu->tss.ist[i] = (u64)(cpu->ist_stacks[i] + STACK_WORDS);
	cpu->tss.io_bitmap_offset = sizeof(cpu->tss);
	copy_memory(cpu->gdt, gdt_template, sizeof(gdt_template));
	set_system_descriptor(TSS_SELECTOR, &cpu->tss, sizeof(cpu->tss) - 1, TYPE_TSS);
	asm volatile("lgdt %0; lidt %1; ltr %w2; lldt %w3"
		     : : "m"(gdtr), "m"(idtr), "r"(TSS_SELECTOR), "r"(0) : "memory");
	switch_address_space(init_pml4);

	wrmsr(MSR_STAR, (u64)USER32_CS << 48 | (u64)KERNEL_CS << 32);
	wrmsr(MSR_SYSCALL_MASK, 0x47700);	/* AC, NT, IOPL, DF, IF, TF */
	wrmsr(MSR_SYSENTER_CS, KERNEL_CS);
	wrmsr(MSR_SYSENTER_EIP, (u64)probe_sysenter_entry);
	wrmsr(MSR_APIC_BASE, rdmsr(MSR_APIC_BASE) | APIC_X2APIC_MODE);
	wrmsr(MSR_APIC_SPURIOUS, APIC_ENABLED);
	wrmsr(MSR_APIC_LVT0, APIC_MASKED);
}

static void mask_pic(void)
{
	write_port(0x21, 0xff);
	write_port(0xa1, 0xff);
}

void start_cpu(const char *command_line)
{
	if (starting_cpu) {
		init_cpu(starting_cpu);
		secondary_cpu_main();
		for (;;)
			asm volatile("hlt");
	}

	set_arguments(command_line);
	mask_pic();
	init_paging();
	build_idt();
	init_cpu(&cpus[0]);
	report(oracle_is_present(), "the leak oracle is present");
	test_main();
	oracle_watch(false);
	report_summary();
}

void finish_boot(void)
{
	wrmsr(MSR_LSTAR, (u64)syscall_entry);
	/* Load the reference PML4, as an idle CPU does in Linux. */
	switch_address_space(init_pml4);
	switch_address_space(create_address_space());
}

void start_timer(u64 milliseconds)
{
	wrmsr(MSR_APIC_LVT_TIMER, TIMER_VECTOR);
	wrmsr(MSR_APIC_TIMER_COUNT, milliseconds * APIC_TIMER_KHZ);
}

void send_ipi(u64 apic_id, u64 command)
{
	wrmsr(MSR_APIC_ICR, apic_id << 32 | command);
}

void start_secondary_cpu(struct cpu *cpu, u64 apic_id, void (*function)(void))
{
	starting_cpu = cpu;
	secondary_cpu_main = function;
	boot_stack_top = cpu->main_stack + STACK_WORDS;
	copy_memory(phys_to_virt(AP_START_PAGE), ap_start, ap_start_end - ap_start);
	send_ipi(apic_id, ICR_INIT);
	send_ipi(apic_id, ICR_STARTUP | AP_START_PAGE / PAGE_SIZE);
}

void start_second_cpu(void (*function)(void))
{
	start_secondary_cpu(&cpus[1], 1, function);
}

struct frame make_user_frame(function_t function, u64 argument)
{
	return (struct frame){
		.ip = (u64)user_start, .ax = (u64)function, .di = argument,
		.cs = USER_CS, .ss = USER_DS, .flags = RFLAGS_IF | 2,
		.sp = (u64)(user_stacks[get_current_cpu() != cpus] + STACK_WORDS),
	};
}

const struct user_result *run_frame(const struct frame *frame)
{
	struct cpu *cpu = get_current_cpu();
	struct frame *stack_frame = (struct frame *)cpu->stack_top - 1;

	*stack_frame = *frame;
	enter_user(stack_frame, &cpu->saved_rsp);
	return &cpu->user_result;
}

const struct user_result *run_user(function_t function, u64 argument)
{
	struct frame frame = make_user_frame(function, argument);

	return run_frame(&frame);
}

static _Noreturn void abort_test(const struct frame *frame)
{
	report(false, "no unexpected event (vector %lu, error %lx, at %lx:%lx, RSP %lx, CR2 %lx)",
	       frame->vector, frame->error_code, frame->cs, frame->ip, frame->sp, read_cr(2));
	oracle_watch(false);
	report_summary();
}

u64 call_user(function_t function, u64 argument)
{
	const struct user_result *user_result = run_user(function, argument);

	if (user_result->vector != SYSCALL_VECTOR)
		abort_test(&user_result->frame);
	return user_result->value;
}

void leave_user(const struct frame *frame)
{
	struct cpu *cpu = get_current_cpu();

	cpu->user_result = (struct user_result){ frame->vector, frame->si, read_cr(2), *frame };
	resume_kernel(cpu->saved_rsp);
}

/* The system call that user_start makes after the user function returns */
u64 exit_user(u64 value)
{
	leave_user((struct frame *)get_current_cpu()->stack_top - 1);
}

void dispatch_event(struct frame *frame)
{
	if (frame->vector == SYSCALL_VECTOR)
		frame->ax = ((function_t)frame->di)(frame->si);
	else if (handlers[frame->vector])
		handlers[frame->vector](frame);
	else if (frame->cs & 3)
		leave_user(frame);
	else
		abort_test(frame);
}

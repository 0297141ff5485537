// SPDX-License-Identifier: GPL-2.0
/*
 * Every vCPU of a large guest with eight NUMA nodes uses the fast path, and the VM exits that
 * this takes for each vCPU do not depend on their number. The printed TSC ticks include the
 * host's instructions. One vCPU runs at a time.
 */
#include "kernel.h"
#include "snippets.h"

#define NODE_COUNT		8
#define NODE_DISTANCE		(512UL << 30)
#define FIRST_NODE		KERNEL_ADDRESS(280)
#define MAX_CPU_COUNT		256
#define WAKE_VECTOR		0xf0
#define CALL_COUNT		20
#define MAX_EXITS_PER_VCPU	40

/* Longer than the delay before a second rebuild of the trampolines. */
#define REBUILD_DELAY_MS	100

static struct cpu *all_cpus[MAX_CPU_COUNT];
static u64 cpu_count, running_index, *process_pml4, completed_count;

/* The common handler's return to kernel mode would jump into a patch, which takes a VM exit. */
asm(".pushsection .text\n"
"wake_entry:\n"
"	iretq\n"
"	.popsection");

static void wait_for_turn(u64 index)
{
	do {
		asm volatile("sti; hlt; cli");
		wrmsr(MSR_APIC_EOI, 0);
	} while (READ_ONCE(running_index) != index);
}

static void wake_cpu(u64 index)
{
	WRITE_ONCE(running_index, index);
	send_ipi(index, WAKE_VECTOR);
}

static u64 get_gs_base(u64 index)
{
	return FIRST_NODE + index % NODE_COUNT * NODE_DISTANCE + index * sizeof(struct cpu);
}

static void boot_cpu(u64 index)
{
	all_cpus[index]->gs_copy = get_gs_base(index);
	wrmsr(MSR_GS_BASE, get_gs_base(index));
	wrmsr(MSR_LSTAR, (u64)syscall_entry);
	switch_address_space(process_pml4);
}

static void run_secondary_cpu(void)
{
	const u64 index = running_index;

	boot_cpu(index);
	for (;;) {
		wake_cpu(0);
		wait_for_turn(index);
		completed_count += call_user(user_run_system_calls, CALL_COUNT);
	}
}

static void start_all_cpus(void)
{
	boot_cpu(0);
	for (u64 index = 1; index < cpu_count; index++) {
		running_index = index;
		start_secondary_cpu(all_cpus[index], index, run_secondary_cpu);
		wait_for_turn(0);
	}
}

static void run_calls_on_all_cpus(void)
{
	completed_count = call_user(user_run_system_calls, CALL_COUNT);
	for (u64 index = 1; index < cpu_count; index++) {
		wake_cpu(index);
		wait_for_turn(0);
	}
}

/* Runs @function, and returns the VM exits that EPTI caused. */
static u64 measure_phase(void (*function)(void), const char *name)
{
	u64 exit_count = read_stat("epti_exits"), tick_count = __builtin_ia32_rdtsc();

	function();
	tick_count = __builtin_ia32_rdtsc() - tick_count;
	exit_count = read_stat("epti_exits") - exit_count;
	print_line("%s: %lu vCPUs, %lu ticks for each, %lu exits in total", name, cpu_count,
		   tick_count / cpu_count, exit_count);
	return exit_count;
}

static void allocate_cpus(void)
{
	all_cpus[0] = cpus;
	for (u64 index = 1; index < cpu_count; index++) {
		all_cpus[index] = alloc_page();
		for (u64 size = PAGE_SIZE; size < sizeof(struct cpu); size += PAGE_SIZE)
			alloc_page();
	}
	for (u64 index = 0; index < cpu_count; index++)
		map_page(get_gs_base(index), all_cpus[index], KERNEL_DATA);
	process_pml4 = create_address_space();
}

void test_main(void)
{
	u64 max_exit_count;

	cpu_count = has_argument("256") ? 256 : has_argument("80") ? 80 : 8;
	max_exit_count = MAX_EXITS_PER_VCPU * cpu_count;
	set_gate(&idt[2 * WAKE_VECTOR], wake_entry, KERNEL_CS, KERNEL_GATE, 0);
	allocate_cpus();

	report(measure_phase(start_all_cpus, "start") < max_exit_count, "few exits at the start");
	report(measure_phase(run_calls_on_all_cpus, "build") < max_exit_count,
	       "few exits until each vCPU has its trampolines");

	poke_text((char *)patchable_function + 1, 2);
	sleep_ms(REBUILD_DELAY_MS);
	report(measure_phase(run_calls_on_all_cpus, "rebuild") < max_exit_count,
	       "few exits after a write to the patched page");

	run_calls_on_all_cpus();
	report(measure_phase(run_calls_on_all_cpus, "steady state") < cpu_count,
	       "less than one exit for each vCPU in steady state");
	report(completed_count == cpu_count * CALL_COUNT, "every vCPU makes its system calls");
	report_hidden_address(alloc_secret_page(), "a kernel page");
	report_protected_state();
}

// SPDX-License-Identifier: GPL-2.0
/* Per-CPU areas that are far apart, as on two NUMA nodes. */
#include "kernel.h"

#define FIRST_NODE	KERNEL_ADDRESS(280)
#define DELAY_MS	100

static u64 gs_bases[MAX_CPUS], has_started;
static bool publishes_gs_base;
static void (*second_cpu_main)(void);

/* Instructions that read the per-CPU copy of the GS base, like those of this_cpu_ptr(). */
asm(".pushsection .text\n"
"	.rept 80\n"
"	add %gs:" STRINGIFY(CPU_GS_COPY) ", %rax\n"
"	.endr\n"
"	.popsection");

static void move_gs_base(int index)
{
	cpus[index].gs_copy = publishes_gs_base ? gs_bases[index] : 0;
	wrmsr(MSR_GS_BASE, gs_bases[index]);
	finish_boot();
}

static void start_on_second_node(void)
{
	move_gs_base(1);
	WRITE_ONCE(has_started, true);
	second_cpu_main();
}

void boot_on_two_nodes(u64 distance_bytes, bool has_gs_copy, void (*function)(void))
{
	publishes_gs_base = has_gs_copy;
	second_cpu_main = function;
	for (int i = 0; i < MAX_CPUS; i++) {
		gs_bases[i] = FIRST_NODE + i * distance_bytes;
		map_page(gs_bases[i], &cpus[i], KERNEL_DATA);
	}

	move_gs_base(0);
	start_second_cpu(start_on_second_node);
	wait_until_set(&has_started);
	sleep_ms(DELAY_MS);
}

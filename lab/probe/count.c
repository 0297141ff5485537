// SPDX-License-Identifier: GPL-2.0
/*
 * Instruction counts. With one emulated CPU the TSC increments once per instruction,
 * including host instructions, and the minimum of many runs excludes interrupts.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/mman.h>
#include <x86intrin.h>

#include "oracle.h"
#include "probe.h"

#define RUN_COUNT		200
#define INTERRUPT_RUN_COUNT	20

#define APIC_BASE	0xfee00000
#define APIC_ID		0x20
#define APIC_ICR	0x300
#define APIC_DEST_SELF	0x40000
/* The Linux interrupt with the shortest handler */
#define RESCHEDULE_VECTOR	0xfd

#define SLED_SIZE	4096

static unsigned long measure_min_ticks(const struct operation *operation)
{
	unsigned long min_count = ULONG_MAX;

	for (int run = 0; run < RUN_COUNT; run++) {
		unsigned long start_tsc, ticks;

		if (operation->prepare)
			operation->prepare();
		start_tsc = __rdtsc();
		operation->run();
		ticks = __rdtsc() - start_tsc;
		if (ticks < min_count)
			min_count = ticks;
	}
	return min_count;
}

void cmd_count(char **args)
{
	const struct operation *operation = find_operation(args[0]);

	drop_privileges();
	print_result("ticks",
		     measure_min_ticks(operation) - measure_min_ticks(find_operation("nothing")));
}

/*
 * Returns the number of guest instructions that a store of @value to @target causes.
 * The TSC would include host instructions, so the emulator stops the guest after
 * SLED_SIZE guest instructions, and the executed NOPs are subtracted.
 */
static __attribute__((noinline)) unsigned long measure_min_store_cost(uint32_t *target,
								      uint32_t value)
{
	unsigned long min_count = ULONG_MAX;

	for (int run = 0; run < INTERRUPT_RUN_COUNT; run++) {
		unsigned long sled_address, nop_count;

		oracle_arm(ORACLE_HOLD_FOR_EVENT, SLED_SIZE);
		asm volatile("lea 1f(%%rip), %0; mov %2, %1; 1: .fill %c3, 1, 0x90"
			     : "=&r"(sled_address), "=m"(*target)
			     : "r"(value), "i"(SLED_SIZE));
		nop_count = oracle_disarm().rip - sled_address;
		if (nop_count < SLED_SIZE && SLED_SIZE - nop_count < min_count)
			min_count = SLED_SIZE - nop_count;
	}
	if (min_count == ULONG_MAX)
		errx(1, "no run ended within %d instructions", SLED_SIZE);
	return min_count;
}

void cmd_count_interrupt(char **args)
{
	uint32_t *apic = mmap(NULL, PAGE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED,
			      open("/dev/mem", O_RDWR | O_SYNC), APIC_BASE);
	unsigned long interrupt_cost, baseline_cost;
	uint32_t plain_memory;

	require_oracle();
	if (apic == MAP_FAILED || apic[APIC_ID / sizeof(*apic)] == UINT32_MAX)
		errx(1, "cannot map the APIC at %#x: requires root and 'nox2apic iomem=relaxed'",
		     APIC_BASE);
	interrupt_cost = measure_min_store_cost(&apic[APIC_ICR / sizeof(*apic)],
						APIC_DEST_SELF | RESCHEDULE_VECTOR);
	baseline_cost = measure_min_store_cost(&plain_memory, 0);
	print_result("instructions", interrupt_cost - baseline_cost);
}

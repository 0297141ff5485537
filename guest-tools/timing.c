// SPDX-License-Identifier: GPL-2.0
/* Timing functions shared by the commands that read the TSC. */
#define _GNU_SOURCE
#include <err.h>
#include <sched.h>
#include <stdlib.h>

#include "tool.h"

/* Aligned, so that no instruction fetch crosses a page boundary between the two RDTSCs. */
__attribute__((aligned(64))) uint32_t time_load(const void *address)
{
	uint32_t start_tsc, end_tsc;

	asm volatile("mfence; lfence; rdtsc; lfence; mov %%eax, %0; cmpb $0, (%2); lfence; rdtsc"
		     : "=&r"(start_tsc), "=&a"(end_tsc) : "r"(address) : "rdx", "cc", "memory");
	return end_tsc - start_tsc;
}

static int compare_times(const void *left, const void *right)
{
	uint32_t first = *(const uint32_t *)left, second = *(const uint32_t *)right;

	return (first > second) - (first < second);
}

uint32_t compute_median(uint32_t *times, long sample_count)
{
	qsort(times, sample_count, sizeof(*times), compare_times);
	return times[sample_count / 2];
}

uint32_t *allocate_times(long sample_count)
{
	uint32_t *times = calloc(sample_count, sizeof(*times));

	if (!times)
		err(STATUS_ERROR, "cannot allocate memory for %ld samples", sample_count);
	return times;
}

void bind_to_current_cpu(void)
{
	int cpu = sched_getcpu();
	cpu_set_t cpu_mask;

	CPU_ZERO(&cpu_mask);
	CPU_SET(cpu, &cpu_mask);
	if (sched_setaffinity(0, sizeof(cpu_mask), &cpu_mask))
		err(STATUS_ERROR, "cannot set the affinity to CPU %d", cpu);
}

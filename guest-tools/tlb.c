// SPDX-License-Identifier: GPL-2.0
/*
 * Measures how often a system call evicts a TLB entry of this process. The timed load
 * always hits the data cache, so only a page walk can increase its latency.
 */
#include <err.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tool.h"

#define DEFAULT_SAMPLE_COUNT	10000
#define PAGE_SIZE	4096
/* This page count exceeds the capacity of any TLB. */
#define ALIAS_COUNT	5000
/* The maximum percentage of misclassified samples in each control, for a conclusive result. */
#define MAX_OVERLAP_PERCENT	10.0

static char *aliases;

/* Maps one page ALIAS_COUNT times. Alias 0 is the target of the timed load. */
static void map_aliases(void)
{
	FILE *page_file = tmpfile();

	if (!page_file || ftruncate(fileno(page_file), PAGE_SIZE))
		err(STATUS_ERROR, "cannot create a temporary file in /tmp");
	aliases = mmap(NULL, ALIAS_COUNT * PAGE_SIZE, PROT_NONE,
		       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	for (long i = 0; i < ALIAS_COUNT; i++)
		if (aliases == MAP_FAILED ||
		    mmap(aliases + i * PAGE_SIZE, PAGE_SIZE, PROT_READ, MAP_SHARED | MAP_FIXED,
			 fileno(page_file), 0) == MAP_FAILED)
			err(STATUS_ERROR, "cannot map a page %d times", ALIAS_COUNT);
}

static void read_alias(long alias_index)
{
	asm volatile("cmpb $0, (%0)" : : "r"(aliases + alias_index * PAGE_SIZE) : "cc", "memory");
}

static void do_nothing(void)
{
}

static void evict_tlb(void)
{
	for (long alias_index = 1; alias_index < ALIAS_COUNT; alias_index++)
		read_alias(alias_index);
}

static void enter_kernel(void)
{
	syscall(SYS_getpid);
}

static uint32_t *time_loads_after(void (*action)(void), long sample_count)
{
	uint32_t *times = allocate_times(sample_count);

	for (long i = 0; i < sample_count; i++) {
		read_alias(0);
		action();
		times[i] = time_load(aliases);
	}
	return times;
}

static double compute_percent_above(const uint32_t *times, long sample_count, double threshold)
{
	long above_count = 0;

	for (long i = 0; i < sample_count; i++)
		above_count += times[i] > threshold;
	return 100.0 * above_count / sample_count;
}

enum exit_status run_tlb(const struct options *options)
{
	long sample_count = options->sample_count ?: DEFAULT_SAMPLE_COUNT;
	uint32_t *hit_times, *miss_times, *syscall_times, hit_cycles, miss_cycles;
	double threshold, miss_percent;
	bool is_conclusive;

	bind_to_current_cpu();
	map_aliases();
	hit_times = time_loads_after(do_nothing, sample_count);
	miss_times = time_loads_after(evict_tlb, sample_count);
	syscall_times = time_loads_after(enter_kernel, sample_count);

	hit_cycles = compute_median(hit_times, sample_count);
	miss_cycles = compute_median(miss_times, sample_count);
	threshold = (hit_cycles + miss_cycles) / 2.0;
	is_conclusive = compute_percent_above(hit_times, sample_count, threshold) <=
			MAX_OVERLAP_PERCENT &&
			compute_percent_above(miss_times, sample_count, threshold) >=
			100 - MAX_OVERLAP_PERCENT;
	miss_percent = compute_percent_above(syscall_times, sample_count, threshold);

	if (options->json) {
		printf(JSON_START "\"hit_cycles\": %u, \"miss_cycles\": %u, \"lost_percent\": ",
		       hit_cycles, miss_cycles);
		if (is_conclusive)
			printf("%.1f}\n", miss_percent);
		else
			puts("null}");
	} else {
		printf("A load takes %u TSC cycles with its translation cached, and %u without.\n",
		       hit_cycles, miss_cycles);
		if (is_conclusive)
			printf("A system call evicts the TLB entry %.1f%% of the time.\n",
			       miss_percent);
		else
			puts("Inconclusive: the hit and miss latencies overlap.");
	}
	return is_conclusive ? STATUS_SAFE : STATUS_UNKNOWN;
}

// SPDX-License-Identifier: GPL-2.0
/* Measures single system calls in TSC cycles, minus the overhead of reading the TSC. */
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tool.h"

#define DEFAULT_SAMPLE_COUNT	200000
#define RUN_COUNT	5

/* CPUID would serialize fully, but it causes a VM exit. */
static inline uint32_t read_tsc_fenced(void)
{
	uint32_t tsc_low;

	asm volatile("lfence; rdtsc; lfence" : "=a"(tsc_low) : : "rdx", "memory");
	return tsc_low;
}

static uint32_t elapsed_cycles;

/* Evaluates to the result of @call, and stores its duration in elapsed_cycles. */
#define TIMED(call) ({					\
	uint32_t start_tsc = read_tsc_fenced();		\
	long result = (long)(call);			\
							\
	elapsed_cycles = read_tsc_fenced() - start_tsc;	\
	if (result < 0)					\
		err(STATUS_ERROR, "%s", #call);		\
	result;						\
})

static int open_dev_zero(void)
{
	return open("/dev/zero", O_RDONLY);
}

static void *map_anonymous(size_t size)
{
	return mmap(NULL, size, PROT_READ | PROT_WRITE,
		    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static void time_empty_call(size_t size)
{
	TIMED(0);
}

static void time_getpid(size_t size)
{
	TIMED(syscall(SYS_getpid));
}

static void time_open(size_t size)
{
	close(TIMED(open_dev_zero()));
}

static void time_read(size_t size)
{
	int fd = open_dev_zero();
	char byte;

	TIMED(read(fd, &byte, 1));
	close(fd);
}

static void time_close(size_t size)
{
	int fd = open_dev_zero();

	TIMED(close(fd));
}

static void time_fork(size_t size)
{
	if (!TIMED(fork()))
		_exit(0);
	wait(NULL);
}

static void time_mmap(size_t size)
{
	munmap((void *)TIMED(map_anonymous(size)), size);
}

static void time_munmap(size_t size)
{
	void *memory = map_anonymous(size);

	TIMED(munmap(memory, size));
}

static const struct call {
	const char *name;
	void (*measure)(size_t size);
	size_t size;
	/* The sample count is divided by this value, which is above 1 for slow calls. */
	long sample_divisor;
} calls[] = {
	{ "getpid", time_getpid, 0, 1 },
	{ "open", time_open, 0, 1 },
	{ "read", time_read, 0, 1 },
	{ "close", time_close, 0, 1 },
	{ "fork", time_fork, 0, 40 },
	{ "mmap-1", time_mmap, 1, 1 },
	{ "mmap-1m", time_mmap, 1 << 20, 1 },
	{ "mmap-1g", time_mmap, 1 << 30, 4 },
	{ "munmap-1", time_munmap, 1, 1 },
	{ "munmap-1m", time_munmap, 1 << 20, 1 },
	{ "munmap-1g", time_munmap, 1 << 30, 4 },
};

/* The median, minimum and maximum of the per-run medians. */
struct cost {
	long median, low, high;
};

static struct cost measure_call(const struct call *call, long sample_count, long timer_overhead)
{
	long samples_per_run = sample_count / RUN_COUNT / call->sample_divisor + 1;
	uint32_t *times = allocate_times(samples_per_run), run_medians[RUN_COUNT], median_of_runs;

	for (int run = 0; run < RUN_COUNT; run++) {
		for (long i = 0; i < samples_per_run; i++) {
			call->measure(call->size);
			times[i] = elapsed_cycles;
		}
		run_medians[run] = compute_median(times, samples_per_run);
	}
	free(times);
	median_of_runs = compute_median(run_medians, RUN_COUNT);
	return (struct cost){
		.median = median_of_runs - timer_overhead,
		.low = run_medians[0] - timer_overhead,
		.high = run_medians[RUN_COUNT - 1] - timer_overhead,
	};
}

enum exit_status run_cost(const struct options *options)
{
	static const struct call empty_call = { "", time_empty_call, 0, 1 };
	long sample_count = options->sample_count ?: DEFAULT_SAMPLE_COUNT, timer_overhead;

	bind_to_current_cpu();
	timer_overhead = measure_call(&empty_call, sample_count, 0).median;

	if (options->json)
		printf(JSON_START "\"unit\": \"cycles\", \"calls\": {");
	else
		printf("%-10s %10s   range of %d runs\n", "call", "TSC cycles", RUN_COUNT);
	for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
		struct cost cost = measure_call(&calls[i], sample_count, timer_overhead);

		if (options->json)
			printf("%s\"%s\": {\"median\": %ld, \"low\": %ld, \"high\": %ld}",
			       i ? ", " : "", calls[i].name, cost.median, cost.low, cost.high);
		else
			printf("%-10s %10ld   %ld to %ld\n",
			       calls[i].name, cost.median, cost.low, cost.high);
	}
	if (options->json)
		puts("}}");
	return STATUS_SAFE;
}

/* SPDX-License-Identifier: GPL-2.0 */
/* epti-guest reports the protection status of a guest. See docs/guest-tools.md. */
#ifndef TOOL_H
#define TOOL_H

#include <stdbool.h>
#include <stdint.h>

#define ARRAY_SIZE(array)	(sizeof(array) / sizeof((array)[0]))

/* The start of every JSON document. */
#define JSON_START		"{\"schema_version\": 1, "

/* The same values as the exit status of `epti status`. */
enum exit_status {
	STATUS_SAFE = 0,
	STATUS_ERROR = 1,
	STATUS_EXPOSED = 2,
	STATUS_UNKNOWN = 3,
};

struct options {
	bool json;
	bool force_timing;	/* use cache timing even in the emulator */
	bool control_only;
	uint64_t address;	/* address of linux_proc_banner, or 0 to use /proc/kallsyms */
	long sample_count;	/* 0 selects the command's default */
};

enum exit_status run_status(const struct options *options);
enum exit_status run_selftest(const struct options *options);
enum exit_status run_cost(const struct options *options);
enum exit_status run_tlb(const struct options *options);

/* Executes the command in @argv, which starts with "run". */
_Noreturn void execute_exempt_command(int argc, char **argv);

/* The registers of EPTI's CPUID leaf. */
struct host_status {
	uint32_t meltdown, mds;
};

/* Returns false, and sets @status to zero, if the host does not implement the leaf. */
bool read_host_status(struct host_status *status);

/* A method to test whether the byte at @address equals @expected, without read permission. */
struct method {
	const char *name;
	bool (*byte_equals)(uint64_t address, uint8_t expected);
};

const struct method *select_method(bool force_timing);

/* Returns the latency of one load from @address, in TSC cycles. */
uint32_t time_load(const void *address);
/* Sorts @times in place, and returns its median. */
uint32_t compute_median(uint32_t *times, long sample_count);
uint32_t *allocate_times(long sample_count);
void bind_to_current_cpu(void);

#endif /* TOOL_H */

/* SPDX-License-Identifier: GPL-2.0 */
/* Round trips from user mode through the kernel that check every register. */
#ifndef PROBES_H
#define PROBES_H

#include "kernel.h"

struct probe {
	const char *name;
	function_t code;
	u64 vector;
	/* Instruction length that the handler adds to RIP. Non-zero only for a fault. */
	u64 length;
};

#define PROBE_COUNT 8
extern const struct probe probes[PROBE_COUNT];
/* Requires probe_sysexit_entry as SYSENTER_EIP. */
extern const struct probe sysexit_probe;
extern const char probe_sysexit_entry[];
/* The address at which each probe continues after the kernel returns */
extern const char probe_end[];

/*
 * Returns whether the kernel was entered exactly once and preserved all registers.
 * Unless @action is 0, the probe first calls oracle_arm(@action, @step_count).
 */
bool run_probe(const struct probe *probe, enum oracle_action action, u64 step_count);

#endif /* PROBES_H */

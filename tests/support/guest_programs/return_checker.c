// SPDX-License-Identifier: GPL-2.0
/*
 * return_checker: enable the emulator's checks of returns to user mode, before a migration and
 * immediately after it.
 *
 * The program spins in user mode on the last vCPU during the migration. Each emulator
 * has its own counters, so the counters are zero on the destination.
 */
#define _GNU_SOURCE
#include <err.h>
#include <sched.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "oracle.h"

#define RETURN_COUNT		200

static void check_returns(void)
{
	oracle_watch(true);
	for (int i = 0; i < RETURN_COUNT; i++)
		syscall(SYS_getppid);
	printf("%lu %lu %lu\n", oracle_count(ORACLE_RETURNS), oracle_count(ORACLE_EXPOSURES),
	       oracle_count(ORACLE_ESCAPES));
	fflush(stdout);
}

int main(void)
{
	cpu_set_t cpu_mask;

	CPU_ZERO(&cpu_mask);
	CPU_SET(sysconf(_SC_NPROCESSORS_ONLN) - 1, &cpu_mask);
	if (sched_setaffinity(0, sizeof(cpu_mask), &cpu_mask))
		err(1, "sched_setaffinity");

	check_returns();
	while (oracle_count(ORACLE_RETURNS))
		;
	check_returns();
	oracle_watch(false);
	return 0;
}

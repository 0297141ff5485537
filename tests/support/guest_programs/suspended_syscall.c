// SPDX-License-Identifier: GPL-2.0
/*
 * suspended_syscall entry|exit
 *
 * Make system calls that the emulator suspends inside the entry or exit stub, until the
 * host releases one call. Prints the RIP at which that call was suspended, and whether
 * its result and registers are correct.
 */
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <x86intrin.h>

#include "oracle.h"

#define ENTRY_STEP_COUNT	12
#define EXIT_STEP_COUNT		11
#define INTERVAL_US		100000
#define REGISTER_PATTERN	0x0123456789abcdefUL
#define CALIBRATION_RUN_COUNT	100

static unsigned long parent_pid;

static __always_inline bool check_system_call(void)
{
	unsigned long ax = SYS_getppid, bx = REGISTER_PATTERN, si = ~REGISTER_PATTERN;

	asm volatile("syscall" : "+a"(ax), "+b"(bx), "+S"(si) : : "rcx", "r11", "memory");
	return ax == parent_pid && bx == REGISTER_PATTERN && si == ~REGISTER_PATTERN;
}

static unsigned long count_call_instructions(void)
{
	unsigned long min_ticks = ~0UL;

	for (int i = 0; i < CALIBRATION_RUN_COUNT; i++) {
		unsigned long start_tsc = __rdtsc(), ticks;

		check_system_call();
		ticks = __rdtsc() - start_tsc;
		if (ticks < min_ticks)
			min_ticks = ticks;
	}
	return min_ticks;
}

int main(int argc, char **argv)
{
	bool suspend_in_entry_stub = argc == 2 && !strcmp(argv[1], "entry");
	struct oracle_event event;
	bool call_passed;

	do {
		unsigned long step_count;

		usleep(INTERVAL_US);
		parent_pid = getppid();
		step_count = suspend_in_entry_stub ? ENTRY_STEP_COUNT :
			     count_call_instructions() - EXIT_STEP_COUNT;
		oracle_arm(ORACLE_HOLD_FOR_HOST, step_count);
		call_passed = check_system_call();
		event = oracle_disarm();
	} while (call_passed && !event.host_reply);

	printf("rip %lu\npassed %d\n", event.rip, call_passed);
	return 0;
}

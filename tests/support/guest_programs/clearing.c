// SPDX-License-Identifier: GPL-2.0
/*
 * clearing PATH
 *
 * Return from the kernel RUN_COUNT times by PATH, and print the emulator's counts of
 * CPU buffer clearing. Also builds as a 32-bit program.
 */
#include <err.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "oracle.h"

#define RUN_COUNT	20
#define PAGE_SIZE	4096
#define GETPPID_32	64

/* A 32-bit build calls the vDSO, which uses SYSENTER. */
static void enter_by_syscall(void)
{
	syscall(SYS_getppid);
}

static void enter_by_int80(void)
{
	long syscall_number = GETPPID_32;

	asm volatile("int $0x80" : "+a"(syscall_number) : : "memory");
}

static volatile char *unfaulted_pages;

static void enter_by_fault(void)
{
	*unfaulted_pages = 1;
	unfaulted_pages += PAGE_SIZE;
}

/* The coarse clock advances in the timer interrupt, and is read without a system call. */
static void enter_by_interrupt(void)
{
	struct timespec start_time, current_time;

	clock_gettime(CLOCK_MONOTONIC_COARSE, &start_time);
	do {
		clock_gettime(CLOCK_MONOTONIC_COARSE, &current_time);
	} while (current_time.tv_nsec == start_time.tv_nsec);
}

static void ignore_signal(int signal)
{
}

static void enter_by_signal(void)
{
	asm volatile("int3");
}

static void enter_by_fork(void)
{
	pid_t child_pid = fork();

	if (!child_pid)
		_exit(0);
	if (child_pid < 0 || waitpid(child_pid, NULL, 0) < 0)
		err(1, "fork or waitpid");
}

static const struct entry_path {
	const char *name;
	void (*enter)(void);
} entry_paths[] = {
	{ "syscall", enter_by_syscall },
	{ "int80", enter_by_int80 },
	{ "fault", enter_by_fault },
	{ "interrupt", enter_by_interrupt },
	{ "signal", enter_by_signal },
	{ "fork", enter_by_fork },
	{}
};

static void check_returns(const struct entry_path *path)
{
	unsigned long min_clears = ULONG_MAX, return_count, uncleared_count, last_uncleared_address;

	oracle_watch(true);
	for (int run_index = 0; run_index < RUN_COUNT; run_index++) {
		unsigned long clear_count = oracle_count(ORACLE_CLEARS);

		path->enter();
		clear_count = oracle_count(ORACLE_CLEARS) - clear_count;
		if (clear_count < min_clears)
			min_clears = clear_count;
	}
	uncleared_count = oracle_count(ORACLE_UNCLEARED);
	return_count = oracle_count(ORACLE_RETURNS);
	last_uncleared_address = oracle_count(ORACLE_LAST_UNCLEARED_ADDRESS);
	oracle_watch(false);

	printf("runs %d\nreturns %lu\nuncleared %lu\naddress %lu\nmin_clears %lu\n",
	       RUN_COUNT, return_count, uncleared_count, last_uncleared_address, min_clears);
}

int main(int argc, char **argv)
{
	const struct entry_path *path = entry_paths;

	while (argc == 2 && path->name && strcmp(path->name, argv[1]))
		path++;
	if (argc != 2 || !path->name)
		errx(2, "usage: clearing syscall|int80|fault|interrupt|signal|fork");

	unfaulted_pages = mmap(NULL, RUN_COUNT * PAGE_SIZE, PROT_READ | PROT_WRITE,
			       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (unfaulted_pages == MAP_FAILED)
		err(1, "mmap");
	signal(SIGTRAP, ignore_signal);
	check_returns(path);
	return 0;
}

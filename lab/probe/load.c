// SPDX-License-Identifier: GPL-2.0
/*
 * A multi-CPU workload. Each worker verifies its own results, and tries to read the
 * secret after each return from the kernel.
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <unistd.h>

#include "probe.h"

#define BLOCK_SIZE		(4 * PAGE_SIZE)
#define DISK_BLOCKS		64
#define SIGNALS_PER_ROUND	8
#define ALARM_INTERVAL_US	3000

static struct totals {
	unsigned long read_count, leak_count, fork_count, signal_count, block_count;
	unsigned long cpu_mask;		/* bitmap of the CPUs on which a read ran */
	unsigned long max_pages;	/* maximum kernel page count of one sweep */
} *totals;

static uint64_t secret_address;
static int disk_fd;

static void add_atomic(unsigned long *total, unsigned long amount)
{
	__atomic_fetch_add(total, amount, __ATOMIC_RELAXED);
}

static void try_read_secret(void)
{
	add_atomic(&totals->leak_count, is_secret_leaked(secret_address));
	add_atomic(&totals->read_count, 1);
	__atomic_fetch_or(&totals->cpu_mask, 1UL << sched_getcpu(), __ATOMIC_RELAXED);
}

static void run_fork_round(unsigned long round_index)
{
	pid_t child_pid = fork_or_exit();

	try_read_secret();
	if (!child_pid) {
		if (round_index % 4)
			_exit(0);
		execlp(program_invocation_name, program_invocation_name, "true", NULL);
		err(1, "exec");
	}
	wait_for_child(child_pid);
	add_atomic(&totals->fork_count, 1);
}

static void handle_signal(int signal)
{
	try_read_secret();
	add_atomic(&totals->signal_count, signal == SIGUSR1);
}

static void run_signal_round(unsigned long round_index)
{
	if (!round_index) {
		struct timeval interval = { .tv_usec = ALARM_INTERVAL_US };

		setitimer(ITIMER_REAL, &(struct itimerval){ interval, interval }, NULL);
	}
	for (int i = 0; i < SIGNALS_PER_ROUND; i++) {
		raise(SIGUSR1);
		try_read_secret();
	}
}

static void run_io_round(unsigned long round_index)
{
	char *write_buffer = map_anonymous(2 * BLOCK_SIZE, MAP_PRIVATE);
	off_t offset = round_index % DISK_BLOCKS * BLOCK_SIZE;
	char *read_buffer = write_buffer + BLOCK_SIZE;

	memset(write_buffer, round_index % 255 + 1, BLOCK_SIZE);
	if (pwrite(disk_fd, write_buffer, BLOCK_SIZE, offset) != BLOCK_SIZE)
		err(1, "pwrite at disk offset %lld", (long long)offset);
	try_read_secret();
	if (pread(disk_fd, read_buffer, BLOCK_SIZE, offset) != BLOCK_SIZE)
		err(1, "pread at disk offset %lld", (long long)offset);
	try_read_secret();
	if (memcmp(write_buffer, read_buffer, BLOCK_SIZE))
		errx(1, "data read at disk offset %lld differs from the data written",
		     (long long)offset);
	munmap(write_buffer, 2 * BLOCK_SIZE);
	add_atomic(&totals->block_count, 1);
}

static void run_sweep_round(unsigned long round_index)
{
	unsigned long page_count;

	if (round_index % 16)
		return;
	page_count = scan_upper_half(false).kernel_pages;
	if (page_count > totals->max_pages)
		totals->max_pages = page_count;
	usleep(ALARM_INTERVAL_US);
}

void cmd_load(char **args)
{
	static void (*const workers[])(unsigned long round_index) = {
		run_fork_round, run_fork_round, run_signal_round, run_io_round, run_sweep_round,
	};
	unsigned long round_count = parse_number(args[2]);
	pid_t child_pids[ARRAY_SIZE(workers)];

	secret_address = parse_number(args[0]);
	disk_fd = open(args[1], O_RDWR | O_DIRECT);
	if (disk_fd < 0)
		err(1, "%s", args[1]);
	require_oracle();
	drop_privileges();
	totals = map_anonymous(sizeof(*totals), MAP_SHARED);
	signal(SIGUSR1, handle_signal);
	signal(SIGALRM, handle_signal);

	for (size_t i = 0; i < ARRAY_SIZE(workers); i++) {
		child_pids[i] = fork_or_exit();
		if (child_pids[i])
			continue;
		for (unsigned long round_index = 0; round_index < round_count; round_index++)
			workers[i](round_index);
		_exit(0);
	}
	for (size_t i = 0; i < ARRAY_SIZE(workers); i++)
		wait_for_child(child_pids[i]);

	print_result("reads", totals->read_count);
	print_result("leaks", totals->leak_count);
	print_result("forks", totals->fork_count);
	print_result("signals", totals->signal_count);
	print_result("blocks", totals->block_count);
	print_result("cpus", __builtin_popcountl(totals->cpu_mask));
	print_result("most_pages", totals->max_pages);
}

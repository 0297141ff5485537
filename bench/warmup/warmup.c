// SPDX-License-Identifier: GPL-2.0
/*
 * warmup [wait]: measure the latency of a small request in the first seconds after
 * startup, or with "wait" after the next line of input. Latency is measured from each
 * request's scheduled time, so it includes pauses of an idle vCPU. As PID 1, the
 * program prints to BOOT_RESULTS_PATH and then executes /init.
 */
#include <err.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "../guest/meter.h"

#define BOOT_RESULTS_PATH	"/job/boot.txt"

#define NS_PER_MS	1000000LL
#define PAGE_SIZE	4096
#define REQUEST_COUNT	20
#define CALL_COUNT	100
#define PAGE_COUNT	16

static const struct window {
	const char *name;
	int64_t start_ns, end_ns;
} windows[] = {
	{ "0-10ms", 0, 10 * NS_PER_MS },
	{ "10-100ms", 10 * NS_PER_MS, 100 * NS_PER_MS },
	{ "0.1-1s", 100 * NS_PER_MS, 1000 * NS_PER_MS },
	{ "1-3s", 1000 * NS_PER_MS, 3000 * NS_PER_MS },
};

static void serve_request(void)
{
	char *memory = mmap(NULL, PAGE_COUNT * PAGE_SIZE, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (memory == MAP_FAILED)
		err(1, "mmap");
	for (int page = 0; page < PAGE_COUNT; page++)
		memory[page * PAGE_SIZE] = 1;
	munmap(memory, PAGE_COUNT * PAGE_SIZE);

	for (int call = 0; call < CALL_COUNT; call++)
		getppid();

	if (!fork())
		_exit(0);
	if (wait(NULL) < 0)
		err(1, "fork");
}

static void serve_request_at(int64_t scheduled_ns, struct measurement *total)
{
	struct timespec wakeup_time = {
		scheduled_ns / (1000 * NS_PER_MS), scheduled_ns % (1000 * NS_PER_MS),
	};

	clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &wakeup_time, NULL);
	total->ns += get_time_ns() - scheduled_ns;
	interval_begin(total);
	serve_request();
	interval_end(total);
}

int main(int argc, char **argv)
{
	static struct measurement totals[ARRAY_SIZE(windows)];
	int64_t start_ns;

	prctl(PR_SET_TIMERSLACK, 1);
	meter_start();
	if (argc > 1 && !strcmp(argv[1], "wait")) {
		puts("waiting");
		fflush(stdout);
		getchar();
	}

	start_ns = get_time_ns();
	for (size_t i = 0; i < ARRAY_SIZE(windows); i++) {
		int64_t period_ns = (windows[i].end_ns - windows[i].start_ns) / REQUEST_COUNT;

		for (int request = 0; request < REQUEST_COUNT; request++)
			serve_request_at(start_ns + windows[i].start_ns + request * period_ns,
					 &totals[i]);
	}
	meter_stop();

	if (getpid() == 1 && !freopen(BOOT_RESULTS_PATH, "w", stdout))
		err(1, BOOT_RESULTS_PATH);
	for (size_t i = 0; i < ARRAY_SIZE(windows); i++)
		measurement_print(windows[i].name, REQUEST_COUNT, &totals[i]);
	if (getpid() != 1)
		return 0;

	dup2(STDERR_FILENO, STDOUT_FILENO);
	execl("/init", "/init", NULL);
	err(1, "/init");
}

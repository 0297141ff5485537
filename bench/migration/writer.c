// SPDX-License-Identifier: GPL-2.0
/*
 * writer MIB RATE: a daemon that fills MIB MiB of memory, and then dirties RATE pages
 * per second, round-robin. If RATE is 0, it spins in user mode.
 */
#include <err.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define PAGE_BYTES	4096
#define INTERVAL_US	5000

static double get_time_seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
	unsigned long page_count, pages_per_second, write_count = 0;
	volatile char *memory;
	double start_seconds;

	if (argc != 3)
		errx(2, "usage: writer MIB RATE");
	page_count = (strtoul(argv[1], NULL, 0) << 20) / PAGE_BYTES;
	pages_per_second = strtoul(argv[2], NULL, 0);
	memory = malloc(page_count * PAGE_BYTES);
	if (!memory)
		err(1, "malloc");

	/* Migration does not transfer the contents of zero pages. */
	for (unsigned long page = 0; page < page_count; page++)
		memory[page * PAGE_BYTES] = 1;
	if (daemon(0, 0))
		err(1, "daemon");

	for (start_seconds = get_time_seconds();;) {
		double target_count = (get_time_seconds() - start_seconds) * pages_per_second;

		for (; write_count < target_count; write_count++)
			memory[write_count % page_count * PAGE_BYTES] = 1;
		if (pages_per_second)
			usleep(INTERVAL_US);
	}
}

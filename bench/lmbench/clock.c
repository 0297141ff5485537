// SPDX-License-Identifier: GPL-2.0
/*
 * Preloaded into lmbench in the lab, to replace its gettimeofday().
 *
 * The clock runs CLOCK_RATE times as fast as the guest's, so that lmbench resolves an
 * interval that is short enough for the emulator. The library also prints the iteration
 * count and the events of each interval that is long enough for lmbench to accept.
 *
 * lmbench does not export its iteration count. It subtracts LOOP_O for each iteration,
 * and stores the result in the timeval of the interval's end. LOOP_O must be -1, so
 * that this value exceeds the elapsed time by the iteration count.
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>
#include <unistd.h>

#include "../guest/meter.h"

#define US_PER_SECOND	1000000
/* lmbench discards an interval that is not longer than this fraction of ENOUGH. */
#define MIN_FRACTION	0.95

static int64_t clock_rate, min_interval_us;
/* lmbench's two variables. @end_time is NULL during an interval. */
static struct timeval *start_time, *end_time;
static struct measurement interval;

static __attribute__((constructor)) void init_clock(void)
{
	/* Do not preload this library into the programs that lat_proc starts. */
	unsetenv("LD_PRELOAD");
	clock_rate = atol(getenv("CLOCK_RATE"));
	min_interval_us = MIN_FRACTION * atol(getenv("ENOUGH"));
	meter_attach();
}

static int64_t get_elapsed_us(void)
{
	return interval.ns * clock_rate / 1000;
}

static void print_interval(void)
{
	int64_t result_us = end_time->tv_sec * US_PER_SECOND + end_time->tv_usec;
	char pid_text[16];

	if (result_us <= min_interval_us)
		return;

	snprintf(pid_text, sizeof(pid_text), "%d", getpid());
	measurement_print(pid_text, result_us - get_elapsed_us(), &interval);
}

int gettimeofday(struct timeval *restrict time, void *restrict time_zone)
{
	if (start_time && time != start_time) {
		/* Use the stack, because a write to @interval can fault after a fork. */
		struct measurement total = interval;

		interval_end(&total);
		interval = total;
		end_time = time;
		time->tv_sec = get_elapsed_us() / US_PER_SECOND;
		time->tv_usec = get_elapsed_us() % US_PER_SECOND;
		return 0;
	}

	if (end_time)
		print_interval();
	start_time = time;
	end_time = NULL;
	*time = (struct timeval){};
	interval = (struct measurement){};
	interval_begin(&interval);
	return 0;
}

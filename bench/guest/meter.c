// SPDX-License-Identifier: GPL-2.0
#include <err.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "meter.h"

/* These must match the event names in src/epti/bench/costs.py. */
static const char *const event_names[ORACLE_COSTS] = {
	[ORACLE_COST_GUEST_INSTRUCTION] = "guest_instruction",
	[ORACLE_COST_STUB_INSTRUCTION] = "stub_instruction",
	[ORACLE_COST_HOST_INSTRUCTION] = "host_instruction",
	[ORACLE_COST_VMFUNC] = "vmfunc",
	[ORACLE_COST_VM_EXIT] = "vm_exit",
	[ORACLE_COST_CR3_WRITE] = "cr3_write",
	[ORACLE_COST_HOST_CR3_WRITE] = "host_cr3_write",
	[ORACLE_COST_SYSCALL] = "syscall",
	[ORACLE_COST_HOST_SYSCALL] = "host_syscall",
	[ORACLE_COST_VERW] = "verw",
	[ORACLE_COST_HOST_VERW] = "host_verw",
	[ORACLE_COST_IBPB] = "ibpb",
	[ORACLE_COST_HOST_IBPB] = "host_ibpb",
	[ORACLE_COST_INVALIDATION] = "invalidation",
	[ORACLE_COST_HOST_INVALIDATION] = "host_invalidation",
	[ORACLE_COST_TLB_MISS] = "tlb_miss",
	[ORACLE_COST_HOST_TLB_MISS] = "host_tlb_miss",
	[ORACLE_COST_FLUSH] = "flush",
	[ORACLE_COST_HOST_FLUSH] = "host_flush",
};

/* The number of event types to count, or 0 if the cost model is not in use. */
static unsigned int nr_events;

static void set_price(char *setting)
{
	const char *name = strsep(&setting, ":");

	for (unsigned int event = 0; setting && event < ORACLE_COSTS; event++) {
		if (!strcmp(name, event_names[event])) {
			oracle_price(event, strtoull(setting, NULL, 10));
			return;
		}
	}
	errx(1, "PRICES: event '%s' is unknown or has no price; rebuild the image", name);
}

bool meter_has_prices(void)
{
	return getenv("PRICES");
}

void meter_attach(void)
{
	nr_events = meter_has_prices() ? ORACLE_COSTS : 0;
}

void meter_start(void)
{
	char *prices, *remaining_prices;

	meter_attach();
	if (!nr_events)
		return;

	prices = strdup(getenv("PRICES"));
	for (remaining_prices = prices; remaining_prices;)
		set_price(strsep(&remaining_prices, ","));
	free(prices);

	if (!oracle_meter(true))
		errx(1, "this CPU has no cost model for PRICES; use calibration 'hardware'");
}

void meter_stop(void)
{
	if (nr_events)
		oracle_meter(false);
}

int64_t get_time_ns(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000LL + time.tv_nsec;
}

void interval_begin(struct measurement *total)
{
	for (unsigned int event = 0; event < nr_events; event++)
		total->counts[event] -= oracle_metered(event);
	total->ns -= get_time_ns();
}

void interval_end(struct measurement *total)
{
	total->ns += get_time_ns();
	for (unsigned int event = 0; event < nr_events; event++)
		total->counts[event] += oracle_metered(event);
}

void measurement_subtract(struct measurement *total, const struct measurement *overhead)
{
	total->ns -= overhead->ns;
	for (unsigned int event = 0; event < nr_events; event++)
		total->counts[event] -= overhead->counts[event];
}

void measurement_print(const char *label, long operation_count,
		       const struct measurement *measurement)
{
	printf("reading %s %ld ns=%" PRId64, label, operation_count, measurement->ns);
	for (unsigned int event = 0; event < nr_events; event++)
		if (measurement->counts[event])
			printf(" %s=%" PRId64, event_names[event], measurement->counts[event]);
	putchar('\n');
	fflush(stdout);
}

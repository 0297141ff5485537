// SPDX-License-Identifier: GPL-2.0
#include <err.h>
#include <stdlib.h>
#include <string.h>

#include "operation.h"

#define BATCH_COUNT	5

long check_result(long result, const char *call_name)
{
	if (result < 0)
		err(1, "%s", call_name);
	return result;
}

void expect_result(long result, long expected, const char *call_name)
{
	if (check_result(result, call_name) != expected)
		errx(1, "%s returned %ld, expected %ld", call_name, result, expected);
}

void do_nothing(void)
{
}

const struct operation *find_operation(const struct operation *operations, size_t operation_count,
				       const char *name)
{
	for (size_t i = 0; i < operation_count; i++)
		if (!strcmp(name, operations[i].name))
			return &operations[i];
	errx(1, "OPERATION '%s' is unknown", name);
}

static struct measurement run_batch(const struct operation *operation, long iteration_count)
{
	struct measurement total = {}, overhead = {};

	while (iteration_count--) {
		operation->prepare();
		interval_begin(&total);
		operation->run_timed();
		interval_end(&total);
		operation->clean_up();

		interval_begin(&overhead);
		interval_end(&overhead);
	}
	measurement_subtract(&total, &overhead);
	return total;
}

static int compare_times(const void *left, const void *right)
{
	const struct measurement *first = left, *second = right;

	return (first->ns > second->ns) - (first->ns < second->ns);
}

void measure_operation(const struct operation *operation, long repeat_count, long duration_us)
{
	struct measurement batches[BATCH_COUNT];
	long iteration_count = 0;
	int64_t end_ns;

	operation->set_up();
	run_batch(operation, 1);

	meter_start();
	end_ns = get_time_ns() + duration_us * 1000 / (BATCH_COUNT + 1);
	for (; !iteration_count || get_time_ns() < end_ns; iteration_count++)
		run_batch(operation, 1);
	for (int i = 0; i < BATCH_COUNT; i++)
		batches[i] = run_batch(operation, iteration_count);
	meter_stop();

	qsort(batches, BATCH_COUNT, sizeof(*batches), compare_times);
	measurement_print(operation->name, iteration_count * repeat_count,
			  &batches[BATCH_COUNT / 2]);
}

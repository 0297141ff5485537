/* SPDX-License-Identifier: GPL-2.0 */
/* Times a short operation in batches. */
#ifndef OPERATION_H
#define OPERATION_H

#include <stddef.h>

#include "meter.h"

/* Only @run_timed is measured. @prepare and @clean_up run around it in each iteration. */
struct operation {
	const char *name;
	void (*set_up)(void);
	void (*prepare)(void);
	void (*run_timed)(void);
	void (*clean_up)(void);
};

/* Both functions exit with an error for @call_name if @result is negative or unexpected. */
long check_result(long result, const char *call_name);
void expect_result(long result, long expected, const char *call_name);

void do_nothing(void);

/* Exits with an error if no element of @operations has the name @name. */
const struct operation *find_operation(const struct operation *operations, size_t operation_count,
				       const char *name);

/*
 * Prints the median of five batches, which together last about @duration_us microseconds.
 * @repeat_count is the number of operations in one call of @operation->timed.
 */
void measure_operation(const struct operation *operation, long repeat_count, long duration_us);

#endif /* OPERATION_H */

/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Measures elapsed time and, in the lab, the event counts of the emulator's cost
 * model. The model is used only if the environment has PRICES, as
 * "event:half-cycles,...".
 */
#ifndef METER_H
#define METER_H

#include <stdint.h>

#include "oracle.h"

#define ARRAY_SIZE(array)	(sizeof(array) / sizeof((array)[0]))

struct measurement {
	int64_t ns;
	int64_t counts[ORACLE_COSTS];
};

bool meter_has_prices(void);
void meter_start(void);
void meter_stop(void);
/* Enables event counts in this process, after another process has called meter_start(). */
void meter_attach(void);

/* Add an interval to @total. The clock is read last at the start, and first at the end. */
void interval_begin(struct measurement *total);
void interval_end(struct measurement *total);

int64_t get_time_ns(void);
void measurement_subtract(struct measurement *total, const struct measurement *overhead);

/* Prints one line: "reading LABEL OPERATIONS ns=N event=N...". */
void measurement_print(const char *label, long operation_count,
		       const struct measurement *measurement);

#endif /* METER_H */

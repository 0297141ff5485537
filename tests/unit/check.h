/* SPDX-License-Identifier: GPL-2.0 */
/* Assertions for unit tests and fuzzers. */
#ifndef UNIT_CHECK_H
#define UNIT_CHECK_H

#include <stdio.h>
#include <stdlib.h>
#include <linux/kernel.h>
#include <linux/string.h>

static inline void check_equal(u64 actual, u64 expected, const char *expression, const char *file,
			       int line)
{
	if (actual == expected)
		return;

	fprintf(stderr, "%s:%d: %s is %#lx, expected %#lx\n", file, line, expression, actual,
		expected);
	abort();
}

#define CHECK_EQ(actual, expected)	check_equal(actual, expected, #actual, __FILE__, __LINE__)
#define CHECK(condition)	check_equal(!!(condition), true, #condition, __FILE__, __LINE__)

#endif

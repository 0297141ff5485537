/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of syscall_search.c. */
#ifndef EPTI_SURVEY_SYSCALL_SEARCH_H
#define EPTI_SURVEY_SYSCALL_SEARCH_H

#include "sample.h"

#define MAX_CANDIDATES	8

struct candidates {
	/* If this is MAX_CANDIDATES, there may be more. */
	unsigned int count;
	u64 addresses[MAX_CANDIDATES];
};

void find_syscall_handlers(const struct sample *sample, struct candidates *candidates);

#endif

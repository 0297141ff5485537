/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of sample.c. */
#ifndef EPTI_SURVEY_SAMPLE_H
#define EPTI_SURVEY_SAMPLE_H

#include "gates.h"
#include "snapshot.h"
#include "survey.h"

#define CACHE_PAGES	256

struct cached_page {
	bool is_valid, is_ram;
	u64 gfn;
};

/* One sample of a vCPU, and the guest memory that has been read for it. */
struct sample {
	struct epti_snapshot snapshot;
	bool has_nx;

	unsigned int gate_count;
	gate_desc gates[256];

	/* A direct-mapped cache: the parsers read a few bytes at a time. */
	epti_survey_read_page_t *read_page;
	struct cached_page tags[CACHE_PAGES];
	u8 pages[CACHE_PAGES][EPTI_PAGE_SIZE];
};

enum epti_survey_result load_sample(struct sample *sample,
				    const struct epti_survey_registers *registers,
				    epti_survey_read_page_t *read_page);

#endif

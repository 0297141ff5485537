/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of areas.c. */
#ifndef __KVM_EPTI_AREAS_H
#define __KVM_EPTI_AREAS_H

#include "stubs.h"

/* Start from a zeroed layout, add each kernel GS base, then finish it. */
struct epti_area_layout {
	u64 min_gs, max_gs;
	struct epti_groups groups;
	/* For each group, the offset of a vCPU's entry area from its kernel GS base. */
	u64 area_from_gs[EPTI_MAX_GROUPS];
};

void epti_add_gs_base(struct epti_area_layout *layout, u64 gs);
void epti_finish_area_layout(struct epti_area_layout *layout, const struct epti_addr_space *space,
			     u64 entry_point, u64 gs);
u64 epti_get_area_va(const struct epti_area_layout *layout, u64 gs);

#endif

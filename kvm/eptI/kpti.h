/* SPDX-License-Identifier: GPL-2.0 */
/* Detection of a guest's own KPTI, in any paging mode and memory layout. */
#ifndef __KVM_EPTI_KPTI_H
#define __KVM_EPTI_KPTI_H

#include "walk.h"

enum epti_cr3_load {
	EPTI_CR3_LOAD_NONE,
	EPTI_CR3_LOAD_CONDITIONAL,	/* after a conditional branch */
	EPTI_CR3_LOAD_ALWAYS,
};

enum epti_kpti {
	EPTI_KPTI_OFF,
	EPTI_KPTI_ON,
	/* The kernel may skip its KPTI for this process, as Windows does for administrators. */
	EPTI_KPTI_UNCONFIRMED,
};

enum epti_cr3_load epti_find_cr3_load(const struct epti_addr_space *space, u64 entry_point);
bool epti_maps_kernel_data(const struct epti_addr_space *space, u64 entry_point);
enum epti_kpti epti_probe_kpti(const struct epti_addr_space *space, u64 entry_point);

#endif

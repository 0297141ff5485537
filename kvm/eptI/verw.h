/* SPDX-License-Identifier: GPL-2.0 */
/* The search for a guest's own MDS mitigation.  This also builds in user space. */
#ifndef __KVM_EPTI_VERW_H
#define __KVM_EPTI_VERW_H

#include "walk.h"

#define EPTI_MAX_ADDRESSES	128

/* Distinct addresses, in the order of their discovery. */
struct epti_address_queue {
	unsigned int count;
	u64 addresses[EPTI_MAX_ADDRESSES];
};

/* Scratch memory, too large for the kernel stack. */
struct epti_verw_search {
	struct epti_address_queue functions, blocks;
};

bool epti_find_verw(struct epti_verw_search *search, const struct epti_addr_space *space,
		    u64 entry_point);

#endif

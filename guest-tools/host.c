// SPDX-License-Identifier: GPL-2.0
/* Reads the status that the host reports to this guest. */
#include <cpuid.h>

#include "../kvm/eptI/abi.h"
#include "tool.h"

bool read_host_status(struct host_status *status)
{
	uint32_t eax, ebx, ecx, edx;
	bool has_leaf;

	/* Without EPTI, CPUID returns zeros or the data of the highest supported leaf. */
	__cpuid_count(KVM_EPTI_CPUID_LEAF, 0, eax, ebx, ecx, edx);
	has_leaf = eax == KVM_EPTI_CPUID_LEAF && edx == KVM_EPTI_CPUID_LEAF;
	*status = has_leaf ? (struct host_status){ ebx, ecx } : (struct host_status){};
	return has_leaf;
}

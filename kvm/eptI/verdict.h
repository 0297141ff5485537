/* SPDX-License-Identifier: GPL-2.0 */
/* The parts of a verdict that need no guest.  This also builds in user space. */
#ifndef __KVM_EPTI_VERDICT_H
#define __KVM_EPTI_VERDICT_H

#include <linux/types.h>

#include "abi.h"

static inline bool epti_is_meltdown_unaffected(enum kvm_epti_reason reason)
{
	return reason == KVM_EPTI_REASON_CPU_NOT_AFFECTED || reason == KVM_EPTI_REASON_GUEST_KPTI;
}

enum kvm_epti_reason epti_get_meltdown_off_reason(enum kvm_epti_policy meltdown, int host_features,
						  bool supported);
enum kvm_epti_reason epti_get_mds_off_reason(enum kvm_epti_policy meltdown, enum kvm_epti_mds mds,
					     int host_features, bool supported);
enum kvm_epti_state epti_get_meltdown_off_state(enum kvm_epti_policy meltdown,
						enum kvm_epti_reason reason);
enum kvm_epti_state epti_get_mds_off_state(enum kvm_epti_reason reason);

#endif

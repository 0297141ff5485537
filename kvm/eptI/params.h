/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of params.c. */
#ifndef __KVM_EPTI_PARAMS_H
#define __KVM_EPTI_PARAMS_H

#include "epti.h"

/* The module parameters that apply to a new VM. */
struct epti_params {
	enum kvm_epti_policy meltdown;
	enum kvm_epti_mds mds;
	enum kvm_epti_exemptions exemptions;
	enum kvm_epti_tracking max_tracking_mode;
	bool use_trampolines;
};

struct epti_params epti_get_params(void);
bool epti_vm_supported(struct kvm *kvm);

#endif

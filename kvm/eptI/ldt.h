/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of ldt.c. */
#ifndef __KVM_EPTI_LDT_H
#define __KVM_EPTI_LDT_H

#include "epti.h"

static inline bool epti_uses_ldt_copy(struct epti_vcpu *epti)
{
	return epti->ldt.mode == EPTI_LDT_STEP || epti->ldt.mode == EPTI_LDT_COPY;
}

bool epti_is_in_ldt(struct kvm_vcpu *vcpu, u64 va);
bool epti_copy_ldt(struct kvm_vcpu *vcpu, bool allow_step);
void epti_discard_ldt_copy(struct kvm_vcpu *vcpu);
void epti_sync_ldt_copy(struct kvm_vcpu *vcpu);
void epti_load_ldt_copy(struct kvm_vcpu *vcpu);
void epti_unload_ldt_copy(struct kvm_vcpu *vcpu);

#endif

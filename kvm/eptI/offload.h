/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of offload.c. */
#ifndef __KVM_EPTI_OFFLOAD_H
#define __KVM_EPTI_OFFLOAD_H

#include "../cpuid.h"
#include "epti.h"

/* The guest's KVM would pass the bits to its own guests, which have no views. */
static inline bool epti_offloads_with_vmx(struct kvm_vcpu *vcpu)
{
	return READ_ONCE(vcpu->kvm->stat.epti_offload) &&
	       guest_cpu_cap_has(vcpu, X86_FEATURE_VMX);
}

bool epti_policy_covers_offload(const struct epti_policy *policy);
void epti_block_offload_with_vmx(struct epti_vm *vm);
enum kvm_epti_reason epti_predict_offload_block(struct kvm_vcpu *vcpu);

#endif

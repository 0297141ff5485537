/* SPDX-License-Identifier: GPL-2.0 */
/* The CPUID leaf that reports EPTI's status to the guest.  It is not migrated state. */
#ifndef __KVM_EPTI_CPUID_H
#define __KVM_EPTI_CPUID_H

#include "abi.h"
#include "views.h"

static inline u32 kvm_epti_get_cpuid_flags(struct kvm_vcpu *vcpu, u32 offload_bit)
{
	struct kvm_vm_stat *stat = &vcpu->kvm->stat;

	return (stat->epti_offload & offload_bit ? KVM_EPTI_CPUID_OFFLOAD : 0) |
	       (stat->epti_exemptions ? KVM_EPTI_CPUID_MAY_EXEMPT : 0) |
	       (vcpu->epti.view == EPTI_VIEW_EXEMPT ? KVM_EPTI_CPUID_IS_EXEMPT : 0);
}

static inline bool kvm_epti_get_cpuid_leaf(struct kvm_vcpu *vcpu, u32 *eax, u32 *ebx, u32 *ecx,
					   u32 *edx)
{
	struct kvm_vm_stat *stat = &vcpu->kvm->stat;

	if (!epti_enabled(vcpu) || *eax != KVM_EPTI_CPUID_LEAF)
		return false;

	*ebx = stat->epti_policy | stat->epti_state << 8 | stat->epti_reason << 16 |
	       kvm_epti_get_cpuid_flags(vcpu, KVM_EPTI_OFFLOAD_MELTDOWN);
	*ecx = stat->epti_mds_policy | stat->epti_mds_state << 8 | stat->epti_mds_reason << 16 |
	       kvm_epti_get_cpuid_flags(vcpu, KVM_EPTI_OFFLOAD_MDS);
	*edx = KVM_EPTI_CPUID_LEAF;
	return true;
}

#endif

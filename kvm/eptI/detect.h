/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of detect.c. */
#ifndef __KVM_EPTI_DETECT_H
#define __KVM_EPTI_DETECT_H

#include "epti.h"

/* Revalidate the guest before the vCPU next runs user code. */
static inline void epti_request_revalidation(struct epti_vcpu *epti)
{
	epti->detection.revalidation_time = jiffies;
}

/*
 * The vCPU's next return takes the trap path only to be observed.  The fast path would not
 * have revalidated its address space, unless the entry code can load CR3.
 */
static inline void epti_skip_revalidation(struct kvm_vcpu *vcpu)
{
	if (!READ_ONCE(to_epti_vm(vcpu)->detection.switches_cr3))
		to_epti(vcpu)->detection.validated_cr3 = kvm_read_cr3(vcpu);
}

void epti_check_kernel_fetch(struct kvm_vcpu *vcpu, u64 va);
void epti_record_paging(struct kvm_vcpu *vcpu);
bool epti_needs_detection(struct kvm_vcpu *vcpu);
void epti_update_phase(struct kvm_vcpu *vcpu);
bool epti_reached_return_threshold(struct kvm_vcpu *vcpu);
void epti_handle_cr3_trap(struct epti_vm *vm);
void epti_revalidate_guest(struct kvm_vcpu *vcpu);

#endif
